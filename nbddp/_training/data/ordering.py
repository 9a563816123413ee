"""The order in which one process would go through a map-style dataset: nbddp's own, or that of the user's sampler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from nbddp._training import positions, randomness, ranks
from nbddp._training.data import loop_body, self_split, subclassed
from nbddp._training.data.cuts import Share
from nbddp._training.positions import Position
from nbddp._transfer.state import glance

_CHUNK = 256  # units that are drawn from a sampler at once
_MEMBERS = 4096  # about as many indices are compared between ranks


class Sampling:
    """The order and the batches that the user asked for. It travels with the loader."""

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, shuffle: bool, options: dict[str, Any]) -> None:
        self.dataset, self.shuffle, self.generator = dataset, shuffle, options.get("generator")
        self.batch_size: int | None = options.get("batch_size")
        self.drop_last = bool(options.get("drop_last"))
        self.given = sampler if batch_sampler is None else batch_sampler  # None for nbddp's own order
        self.has_batches = batch_sampler is not None
        if type(sampler) is SequentialSampler and len(sampler) == len(dataset):
            self.given = None
        elif shuffle and self.generator is not None and sampler is None:
            self.given = RandomSampler(dataset, generator=self.generator)
        elif self.is_a_permutation and sampler.generator is None:
            self.given, self.shuffle = None, True

    @property
    def is_a_permutation(self) -> bool:
        given = self.given
        return type(given) is RandomSampler and not given.replacement and len(given) == len(self.dataset)

    @property
    def chain(self) -> list[Any]:
        """The user's sampler, and those that it wraps."""
        found = [] if self.given is None else [self.given]
        while found and len(found) < 8 and (inner := glance.attributes(found[-1]).get("sampler")) is not None:
            found.append(inner)
        return found

    def kind(self) -> tuple[int, bool]:
        """The length and the shuffle, by which a checkpoint knows the loader."""
        if self.given is None or self.is_a_permutation:
            return len(self.dataset), self.shuffle or self.is_a_permutation
        if isinstance(self.given, DistributedSampler):
            return len(self.dataset), self.shuffle or bool(getattr(self.given, "shuffle", False))
        # An estimate may differ from call to call, and then does not from run to run.
        with randomness.OwnGenerators(0), contextlib.suppress(*subclassed.HAS_NO_LENGTH):
            return len(self.given), False
        return 0, False


class Order:
    """Draws each pass's order in one process. Its units are indices, or a batch sampler's batches."""

    def __init__(self, sampling: Sampling, already_split: bool | None) -> None:
        self.sampling = sampling
        self.split = self_split.Verdict(sampling.given, already_split)
        self._whole = None if already_split else _whole_sampler(sampling.chain)
        self._is_own = sampling.given is None
        self._settings = _settings_of(sampling.chain)
        self._has_own_epochs = any(getattr(each, "epoch", None) for each in sampling.chain)

    @property
    def has_whole_batches(self) -> bool:
        """Whether a unit is all that one batch is fetched by."""
        sampling = self.sampling
        return sampling.batch_size is None and not (sampling.has_batches and self._whole is not None)

    def share(self, *, is_split: bool) -> Share:
        rank, count = (0, 1) if is_split else ranks.team()
        batching = self.sampling.given if self.sampling.has_batches and self._whole is not None else self.sampling
        return Share(rank, count, batching.batch_size or 1, batching.drop_last)

    def length(self, position: Position) -> tuple[int, bool]:
        """The number of units, which may be an estimate, and whether they are one rank's."""
        if self._whole is not None:
            return _kept_by(self._whole), False
        if self._is_own or self.sampling.is_a_permutation:
            return len(self.sampling.dataset), bool(self.split.is_split)
        with randomness.OwnGenerators(_samplers_seed(position)):
            length = len(self.sampling.given)
        is_all = not self.sampling.has_batches and length == len(self.sampling.dataset)
        return length, bool(self.split.is_split) if is_all else self.split.guess()

    def set_epoch(self, epoch: int) -> None:
        """For the loop, or a framework."""
        self._has_own_epochs = True
        self._set_epoch(epoch)

    def _set_epoch(self, epoch: int) -> None:
        if (taker := next((each for each in self.sampling.chain if hasattr(each, "set_epoch")), None)) is not None:
            taker.set_epoch(epoch)

    def draw(self, position: Position) -> tuple[Iterable[Any], bool]:
        """The units of a pass, as a sequence unless they seem endless, and whether they are unshuffled."""
        sampling, whole = self.sampling, self._whole
        was_replaced = positions.keeps_first_rules() and (whole is sampling.given or sampling.is_a_permutation)
        if self._is_own or was_replaced:
            length = len(sampling.dataset if whole is None else whole.dataset)
            return (_permutation(length, _seed_of(position)), False) if position.kind[1] else (range(length), True)
        if _settings_of(sampling.chain) != self._settings or loop_body.mentions("set_epoch"):
            self._has_own_epochs = True
        if positions.keeps_first_rules() or not self._has_own_epochs:
            self._set_epoch(position.epoch)
        if whole is None:
            try:
                order = self._run_sampler(position)
            except self_split.Unclear:
                if not sampling.is_a_permutation:
                    raise
                self._is_own = True  # each rank has seeded its generator in its own way, and any order will do
                return self.draw(position)
        elif whole.shuffle or sampling.shuffle:
            order = _permutation(len(whole.dataset), whole.seed + whole.epoch)[: _kept_by(whole)]
        else:
            order = range(_kept_by(whole))
        self._settings = _settings_of(sampling.chain)
        return order, isinstance(order, range) or type(sampling.chain[-1]) in (SequentialSampler, range)

    def _run_sampler(self, position: Position) -> Iterable[Any]:
        """With the same random numbers on all ranks, unless it is said to be split."""
        sampling = self.sampling
        seed = _samplers_seed(position, *([ranks.rank()] if self.split.stated else []))
        chunks = randomness.in_chunks(sampling.given, _CHUNK, _OnTheCpu(seed))
        head: list[Any] = []
        room = 4 * len(sampling.dataset) + _MEMBERS  # samples, beyond which it is drawn as the pass goes on
        held = (getattr(each, "generator", None) for each in sampling.chain)
        if (generator := next((each for each in held if isinstance(each, torch.Generator)), None)) is not None:
            self._rewind(generator, position)
        while room > 0 and (chunk := next(chunks, None)) is not None:
            head += chunk
            room -= sum(map(_samples_in, chunk)) if self.has_whole_batches else len(chunk)
        if generator is not None:
            position.generator_after = generator.get_state().tolist()
        if self.split.is_open:
            self.split.decide(_draws_of(head, len(sampling.dataset), is_complete=room > 0))
        return head if room > 0 else itertools.chain(head, itertools.chain.from_iterable(chunks))

    def _rewind(self, generator: torch.Generator, position: Position) -> None:
        """A pass that is drawn again, after a look at one batch or after a resume, has the same order."""
        is_untouched = position.generator_after in (None, generator.get_state().tolist())
        if position.generator is not None and is_untouched:
            generator.set_state(torch.tensor(position.generator, dtype=torch.uint8, device="cpu"))
        position.generator = generator.get_state().tolist()
        if generator is self.sampling.generator and not positions.keeps_first_rules():
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)  # as a DataLoader does


class _OnTheCpu(randomness.OwnGenerators):
    """Under a default device a sampler would draw from that device's generator."""

    def __enter__(self) -> None:
        super().__enter__()
        self._device: Any = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
        self._device.__enter__()

    def __exit__(self, *_: object) -> None:
        self._device.__exit__(None, None, None)
        super().__exit__()


def _whole_sampler(chain: list[Any]) -> Any:
    """torch's own DistributedSampler, if its share is the one that nbddp would cut from its whole order.

    Then an evaluation can do without its padding, and one that was made in the notebook works on every rank.
    """
    if [type(each) for each in chain] not in ([DistributedSampler], [BatchSampler, DistributedSampler]):
        return None
    count = ranks.team()[1]
    return chain[-1] if count == 1 or chain[-1].num_replicas in (1, count) else None


def _kept_by(sampler: Any) -> int:
    length = len(sampler.dataset)
    return length - length % ranks.team()[1] if sampler.drop_last else length


def _draws_of(units: list[Any], dataset_length: int, *, is_complete: bool) -> self_split.Draws:
    indices = [index for unit in plain(units) for index in (unit if isinstance(unit, (list, range)) else (unit,))]
    every = dataset_length // _MEMBERS + 1
    digests = (each if type(each) is int else self_split.digest(each) for each in indices)
    members = [each for each in digests if (each * 2654435761 >> 16) % every == 0]  # the same indices on all ranks
    return self_split.Draws(self_split.digest(indices), members[: 4 * _MEMBERS], is_complete)


def plain(units: Any) -> Any:
    """With numbers and lists in place of tensors and arrays, whose `repr` leaves some out."""
    if hasattr(units, "tolist"):
        return units.tolist()
    if isinstance(units, list) and not (units and type(units[0]) is int):
        return [plain(each) for each in units]
    return units


def _samples_in(unit: Any) -> int:
    is_many = isinstance(unit, (list, tuple, range)) or bool(getattr(unit, "ndim", False))
    return max(1, len(unit)) if is_many else 1


def _seed_of(position: Position, *more: int) -> int:
    return randomness.mix(positions.seed_of(position), position.epoch, *more)


def _samplers_seed(position: Position, *more: int) -> int:
    """Not that of nbddp's own order, or a sampler that calls `randperm` would shuffle as a loader beside it does."""
    seed = _seed_of(position, *more)
    return seed if positions.keeps_first_rules() else randomness.mix(seed)


def _permutation(length: int, seed: int) -> list[int]:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu").tolist()


def _settings_of(chain: list[Any]) -> list[dict[str, Any]]:
    held = map(glance.attributes, chain)
    return [{name: value for name, value in each.items() if type(value) in glance.SCALARS} for each in held]
