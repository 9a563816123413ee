"""One rank's batches of a stream. Every rank reads all of it and keeps its part, unless it has split itself."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from nbddp._rank import context
from nbddp._rank.loop import fingerprints
from nbddp._training import positions, randomness, ranks
from nbddp._training.data import feeds, self_split, subclassed
from nbddp._training.data.feeds import Feed, Layout, Step
from nbddp._training.positions import Position

_HEAD = 64  # samples by which the ranks' streams are compared
_HEAD_OF_BATCHES = 8
_READ_AHEAD = 8


class _Keep(enum.IntEnum):
    ALL = enum.auto()
    PADDED = enum.auto()  # each n-th item, and equally many on all ranks
    STRETCH = enum.auto()  # a stretch of each step's items, and none twice


class _Repeat(NamedTuple):
    item: Any


class _Loaded(NamedTuple):
    """What comes out of the engine, which may be in a worker."""

    batch: Any
    rows: int
    repeats: int = 0
    trimmed: Any = None


class Streamed:
    """A loader's source in one process."""

    def __init__(
        self, stream: Any, size: int | None, already_split: bool | None, *, drop_last: bool, exact: bool
    ) -> None:
        """The stream may be a DataLoader, which is then run as it is."""
        self._stream, self._size, self._drop_last, self._exact = stream, size, drop_last, exact
        self._is_a_loader = isinstance(stream, DataLoader)
        self._split = self_split.Verdict(stream, already_split)
        self._engines = feeds.Engines()

    def count(self, _: Position) -> int:
        """The number of batches in a pass."""
        length = len(self._stream)
        rank, count = (0, 1) if self._split.guess() else ranks.team()
        per_step = count * (self._size or 1)
        if self._exact:
            return length // per_step + (length % per_step > rank)
        return (math.floor if self._drop_last else math.ceil)(length / per_step)

    def begin(self, loader: DataLoader[Any], position: Position, *, evaluates: bool, skip: int) -> Feed:
        taken = self._engines.take(loader, lambda: self._engine(loader))
        engine: Any = taken[0]
        split, by_rank = self._split, [ranks.rank()] if self._split.stated else []
        seed, first_item = randomness.mix(positions.seed_of(position), position.epoch, *by_rank), None
        if positions.keeps_first_rules() or (context.current is None and ranks.team()[1] == 1):
            engine.dataset.nbddp_seed(None)
            split.is_split = split.knows_its_place if split.is_open else split.is_split
        else:
            engine.dataset.nbddp_seed(seed)
            if split.is_open:
                if self._is_a_loader:
                    subclassed.shuffle_alike(self._stream)
                split.decide(self._look(loader, position, engine))
            elif split.stated is None and ranks.team()[1] > 1 and not engine.num_workers:
                first_item = engine.dataset.nbddp_head(1)
        if not evaluates and not self._exact:
            split.check_for_training()
        if split.is_split:
            layout, keep = Layout.OWN, _Keep.ALL
        elif evaluates or self._exact:
            layout, keep = Layout.BY_STEP, _Keep.STRETCH
        else:
            layout, keep = Layout.INTERLEAVED, _Keep.PADDED
        engine.dataset.nbddp_keep(keep)
        made = Feed(self._load(taken, feeds.start(engine, position, *by_rank)), layout)
        made.is_sequential, made.read_ahead = not self._is_a_loader, 1 if self._is_a_loader else _READ_AHEAD
        made.may_be_uneven = keep is not _Keep.PADDED
        made.digest = 0 if split.is_split else self_split.digest((seed, first_item if position.has_passed else None))
        return made

    def _look(self, loader: DataLoader[Any], position: Position, engine: Any) -> self_split.Draws:
        """At the stream's first items. Workers are started for that alone, and have a copy of the stream to spoil."""
        length = _HEAD if self._size else _HEAD_OF_BATCHES
        if not engine.num_workers:
            digests = engine.dataset.nbddp_head(length)
        else:
            options = {"batch_size": None, "collate_fn": _as_it_is, "persistent_workers": False, "pin_memory": False}
            (digests,) = feeds.start(feeds.engine(loader, _Head(engine.dataset, length), **options), position)
        is_complete = len(digests) < length and engine.num_workers < 2
        return self_split.Draws(self_split.digest(digests), [each for each in digests if each is not None], is_complete)

    def _engine(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        has_workers = bool(loader.num_workers) and not self._is_a_loader
        share = _StreamShare(self._stream, self._size or 1, self._drop_last, has_workers=has_workers)
        if self._is_a_loader:
            return DataLoader(share, None, collate_fn=functools.partial(_collate_one, _as_it_is))
        collate = functools.partial(_collate if self._size else _collate_one, loader.collate_fn)
        return feeds.engine(loader, share, batch_size=self._size, drop_last=self._drop_last, collate_fn=collate)

    def _load(self, taken: Any, batches: Iterator[_Loaded]) -> Iterator[Step]:
        try:
            for batch, rows, repeats, trimmed in batches:
                yield Step(batch, rows, repeats, None if trimmed is None else functools.partial(_as_it_is, trimmed))
        finally:
            self._engines.give_back(taken)


class _Facade(IterableDataset[Any]):
    """Has the attributes of the stream in it, for a `worker_init_fn` that sets them on `get_worker_info().dataset`."""

    _nbddp_compares_datasets = False  # read by the rank's checks

    def __init__(self, stream: Any, **own: Any) -> None:
        vars(self).update(_stream=stream, **own)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_stream" not in vars(self):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stream, name, value)


class _StreamShare(_Facade):
    _begun: Iterator[list[Any]] | None

    def __init__(self, stream: Any, size: int, drop_last: bool, *, has_workers: bool) -> None:
        # The seed and the way of keeping, where workers that persist see each pass's.
        plan = multiprocessing.RawArray("q", 2) if has_workers else [0, 0]
        super().__init__(stream, _team=ranks.team(), _size=size, _drop_last=drop_last, _plan=plan, _begun=None)

    def nbddp_seed(self, seed: int | None) -> None:
        """With None, the stream draws from the process's generators."""
        self._plan[0], vars(self)["_begun"] = -1 if seed is None else seed, None

    def nbddp_keep(self, keep: _Keep) -> None:
        self._plan[1] = keep

    def nbddp_head(self, length: int) -> list[int | None]:
        """The digests of the first items. The next iteration in this process begins with those same items."""
        turns, read = self._turns(), list[list[Any]]()
        while len(read) * self._team[1] * self._size < length and (turn := next(turns, None)) is not None:
            read.append(turn)
        vars(self)["_begun"] = itertools.chain(read, turns)
        return [fingerprints.of_batch(item) for item in itertools.islice(itertools.chain(*read), length)]

    def _turns(self) -> Iterator[list[Any]]:
        """The items of one step of all ranks at a time."""
        seed, worker, (rank, count) = self._plan[0], get_worker_info(), self._team
        around: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if seed >= 0:
            around = randomness.OwnGenerators(seed if worker is None else randomness.mix(seed, worker.id))
            if worker is not None:
                context.seed_the_cpu(randomness.mix(seed, worker.id, rank))  # for `collate_fn`
        return randomness.in_chunks(self._stream, count * self._size, around)

    def __iter__(self) -> Iterator[Any]:
        turns, vars(self)["_begun"] = self._begun or self._turns(), None
        keep, (rank, count) = self._plan[1], self._team
        for turn in turns:
            if keep == _Keep.ALL:
                yield from turn
            elif len(turn) < count * self._size and self._drop_last:
                return
            elif keep == _Keep.STRETCH:
                own = feeds.even_parts(len(turn), count)[rank]
                yield from turn[own.start : own.stop]
            else:
                yield from turn[rank::count]
                # All ranks see the same last, short turn, so they agree on it without a collective.
                if 0 < (short := len(turn) % count) <= rank:
                    yield _Repeat(turn[len(turn) - short + rank % short])


class _Head(_Facade):
    def __init__(self, share: _StreamShare, length: int) -> None:
        super().__init__(share, _length=length)

    def __iter__(self) -> Iterator[Iterable[int | None]]:
        if (worker := get_worker_info()) is not None and worker.id == 0:
            yield self._stream.nbddp_head(self._length)


def _as_it_is(item: Any) -> Any:
    return item


def _collate(collate: Callable[[Any], Any], samples: list[Any]) -> _Loaded:
    if type(samples[-1]) is not _Repeat:
        return _Loaded(collate(samples), len(samples))
    batch = collate([*samples[:-1], samples[-1].item])
    with randomness.OwnGenerators(0):
        return _Loaded(batch, len(samples), 1, collate(samples[:-1]) if samples[:-1] else None)


def _collate_one(convert: Callable[[Any], Any], item: Any) -> _Loaded:
    is_repeat = type(item) is _Repeat
    batch = convert(item.item if is_repeat else item)
    rows = fingerprints.batch_length(batch) or 1
    return _Loaded(batch, rows, rows * is_repeat)
