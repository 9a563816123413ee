"""Tells whether a sampler or a stream has split itself by rank, from what the ranks draw and from what it is."""

from __future__ import annotations

import heapq
import inspect
import itertools
import re
import types
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import DistributedSampler

from nbddp._rank import context
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop import fingerprints
from nbddp._training import ranks
from nbddp._transfer.state import code, glance

_RANK = re.compile(r"(^|_)(rank|shard_id|shard_index|process_index)$", re.IGNORECASE)
_COUNT = re.compile(r"(^|_)(world_size|world|num_replicas|replicas|num_shards|num_processes)$", re.IGNORECASE)
_MOST_HELD = 1024
_DEPTH = 5
_CHANCE = 0.1  # the part of a rank's draws that may be another's too, as padding or as equal lines of a text

_verdicts: dict[roll_call.Key, bool] = {}  # for a rank that asks alone


class Unclear(ValueError):
    """The ranks draw different things, which are not evidently parts of one whole."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class Draws(NamedTuple):
    """What one rank drew, while the global generators were the same on all."""

    order: int  # a digest
    members: list[int]  # the digests of some items; the same choice on all ranks
    is_complete: bool  # the source had no more


class _Testimony(NamedTuple):
    order: int
    members: list[int]
    is_complete: bool
    knows_its_place: bool  # it holds this rank and the number of ranks
    asks_for_rank: bool
    holdings: dict[str, list[int]]  # the digests of what its sequences hold, such as the names of files


def digest(item: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(item).encode(errors="replace"))


class Verdict:
    """Whether one sampler or stream has split itself. It is reached once, at the first pass that all ranks make."""

    def __init__(self, source: Any, stated: bool | None) -> None:
        self._source = source
        self.stated = self.is_split = stated  # None while it is not known
        self._guess: bool | None = None
        self._without_items: list[int] = []  # ranks

    @property
    def is_open(self) -> bool:
        return self.is_split is None and ranks.team()[1] > 1

    @property
    def knows_its_place(self) -> bool:
        return self._testify(Draws(0, [], False)).knows_its_place

    def guess(self) -> bool:
        """For `len`, which may be asked before the first pass and must draw nothing."""
        if not self.is_open:
            return bool(self.is_split)
        if self._guess is None:
            own = self._testify(Draws(0, [], False))
            self._guess = own.knows_its_place or own.asks_for_rank
            if not self._guess and own.holdings:
                found = roll_call.of_all(("nbddp.loader", "length", type(self._source).__name__), own.holdings)
                self._guess = found is not None and _hold_parts(found)
        return self._guess

    def decide(self, draws: Draws) -> None:
        """It stays open if this rank is alone in asking. Raises `Unclear`."""
        name = type(self._source).__name__
        key = "nbddp.loader", "split", name
        if (found := roll_call.of_all(key, list(self._testify(draws)))) is not None:
            everyones = [_Testimony(*each) for each in found]
            _verdicts[key] = _judge(name, everyones)
            empty = [rank for rank, each in enumerate(everyones) if each.is_complete and each.order == digest([])]
            self._without_items = empty if len(empty) < len(everyones) else []
            if self._guess and not _verdicts[key]:
                warnings.warn(
                    f"len() of this loader took its {name} to be one rank's share, but all ranks draw the same from "
                    "it, so that length was too high. Pass already_split=False to nbddp.loader.",
                    stacklevel=2,
                )
        elif key not in _verdicts and context.current is None:
            warnings.warn(
                f"Within {roll_call.PATIENCE:.0f} s not all ranks came to this loader, so nbddp takes its {name} to be "
                "the same on all. Pass already_split=True or already_split=False, and no rank has to wait.",
                stacklevel=2,
            )
        self.is_split = _verdicts.get(key)

    def check_for_training(self) -> None:
        """A rank with no first batch never enters the loop, so it cannot be handed any."""
        if self._without_items:
            raise ValueError(
                f"This {type(self._source).__name__} splits itself by rank, and gives rank {self._without_items[0]} "
                "nothing to train on. Give it at least as many shards as there are ranks, or leave the split to "
                "nbddp.loader."
            )

    def _testify(self, draws: Draws) -> _Testimony:
        parts = dict(_parts(self._source, "", _DEPTH, set()))
        return _Testimony(*draws, any(map(_knows_its_place, parts.values())), _asks_for_rank(parts), _holdings(parts))


def _judge(name: str, everyones: list[_Testimony]) -> bool:
    all_know = all(each.knows_its_place for each in everyones)
    if len({each.order for each in everyones}) == 1:
        return all_know and len(set(everyones[0].members)) < 2  # items that are all alike prove nothing
    if all_know:
        return True
    is_all_seen = all(each.is_complete for each in everyones)
    holds_a_part = _hold_parts([each.holdings for each in everyones])
    if _are_disjoint([each.members for each in everyones]) and (
        is_all_seen or holds_a_part or all(each.asks_for_rank for each in everyones)
    ):
        return True
    raise Unclear(
        f"This {name} gives each rank other items, and nbddp cannot tell that they are shares of one whole. If it is "
        "the whole data, make it the same on all ranks: build it in the notebook, or give its shuffle or its split a "
        "fixed seed, such as random_state. If each rank is to use what it draws, pass already_split=True to "
        "nbddp.loader."
    )


def _hold_parts(holdings: list[dict[str, list[int]]]) -> bool:
    for path in holdings[0]:
        sets = [set(each.get(path, ())) for each in holdings]
        if all(sets) and len(set().union(*sets)) == sum(map(len, sets)):
            return True
    return False


def _are_disjoint(members: list[list[int]]) -> bool:
    sets = [set(each) for each in members]
    holders = Counter(itertools.chain.from_iterable(sets))
    shared = {member for member, count in holders.items() if count > 1}
    # What one rank draws twice, such as an empty line, may come to all of them.
    common = {member for each in members for member, count in Counter(each).items() if count > 1}
    singles = [each - common for each in sets]
    allowed = max(len(sets) - 1, _CHANCE * max(map(len, singles)))
    return len(shared - common) <= allowed and len(holders) - len(shared) > len(shared)


def _parts(obj: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object and what it holds, by path, without going into its data."""
    if type(obj) in glance.SCALARS - {range} or id(obj) in seen or isinstance(obj, (type, types.ModuleType)):
        return
    seen.add(id(obj))
    yield path, obj
    if isinstance(obj, torch.nn.Module) or not depth:
        return
    held: dict[Any, Any] = dict(glance.attributes(obj))
    if isinstance(obj, (dict, list, tuple)) and len(obj) <= 16:
        held.update(obj if isinstance(obj, dict) else enumerate(obj))
    held.update({name: getattr(obj, name) for name in ("func", "keywords") if type(obj).__name__ == "partial"})
    for name, value in list(held.items())[:64]:
        yield from _parts(value, f"{path}.{name}", depth - 1, seen)


def _knows_its_place(obj: Any) -> bool:
    rank, size = ranks.team()
    held = obj if type(obj) is dict and len(obj) <= 16 else glance.attributes(obj)
    numbers = [(str(name), value) for name, value in held.items() if type(value) is int]
    if isinstance(obj, DistributedSampler):
        return 1 < int(held.get("num_replicas", 1)) <= size  # fewer where several ranks hold one replica
    has_rank = any(value == rank and _RANK.search(name) for name, value in numbers)
    return has_rank and any(value == size and _COUNT.search(name) for name, value in numbers)


def _asks_for_rank(parts: dict[str, Any]) -> bool:
    functions = [each for each in parts.values() if isinstance(each, types.FunctionType)]
    # These libraries' classes mention the rank whether or not they split by it.
    classes = {
        base
        for each in parts.values()
        for base in type(each).__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "torch", "datasets")
    }
    functions += [each for base in classes for each in vars(base).values() if inspect.isfunction(each)]
    for function in functions:
        uses = code.uses(function.__code__)
        if any(map(_RANK.search, (*uses.words, *uses.strings, *function.__code__.co_varnames))):
            return True
    return False


def _holdings(parts: dict[str, Any]) -> dict[str, list[int]]:
    """Of long sequences, only those of indices count, by their lowest."""
    found = {}
    for path, part in parts.items():
        is_array = isinstance(part, torch.Tensor) or type(part).__module__ == "numpy"
        if is_array and getattr(part, "ndim", 0) == 1 and "int" in str(part.dtype):
            part = part.tolist()
        if not isinstance(part, (list, tuple, range)) or not part:
            continue
        if len(part) <= _MOST_HELD:
            digests = [each if type(each) is int else fingerprints.of_batch(each, 16) for each in part]
            found[path] = [each for each in digests if each is not None]
        elif isinstance(part, range):
            found[path] = list(part[:_MOST_HELD])
        elif set(map(type, part)) == {int}:
            found[path] = heapq.nsmallest(_MOST_HELD, part)
    return found
