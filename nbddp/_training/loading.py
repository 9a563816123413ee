"""`loader`: this rank's share of a dataset."""

from __future__ import annotations

import itertools
import math
import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._training import collectives, positions, randomness, ranks
from nbddp._training.batches import to_device
from nbddp._training.positions import Position
from nbddp._transfer.memory import workers
from nbddp._transfer.state.glance import Glance


class _Share(DistributedSampler[int]):
    """It asks for the rank as it is used, since it may have been made in the notebook or by another rank.

    Of its base it has only the name, by which Lightning knows not to shard it again.
    """

    _nbddp_of_one_rank = True

    def __init__(self, dataset: Any, own: list[Position], drop_last: bool, source: Any = None) -> None:
        """`source` is the user's own sampler or batch sampler, whose order the ranks then share out."""
        self._dataset, self._drop_last, self._source = dataset if source is None else source, drop_last, source
        self._own, self.position = own, own[0]
        _, self._shuffle, self._exact, _ = self.position.kind

    def set_epoch(self, epoch: int) -> None:
        """Not needed, as each pass has a new order. It makes the next pass that of `epoch`."""
        for position in self._own:
            position.epoch, position.peeked_at = epoch, None

    def _places(self) -> range:
        length, rank, size = len(self._dataset), *ranks.team()
        if self._exact:
            each, extra = divmod(length, size)
            start = rank * each + min(rank, extra)
            return range(start, start + each + (rank < extra))
        # Interleaved, so that the ranks' batches at one step are together one process's batch.
        each = length // size if self._drop_last else math.ceil(length / size)
        return range(rank, each * size, size)

    def __len__(self) -> int:
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        length = len(self._dataset)
        order: Sequence[int] = range(length)
        if self._source is not None:
            if hasattr(self._source, "set_epoch"):
                self._source.set_epoch(self.position.epoch)
            with randomness.seeded(randomness.mix(positions.seed_of(self.position), self.position.epoch)):
                order = list(self._source)  # the same on all ranks
            if len(order) != length:
                raise ValueError(f"The sampler gave {len(order)} items, and its len() is {length}. They must agree.")
        elif self._shuffle:
            generator = torch.Generator().manual_seed(
                randomness.mix(positions.seed_of(self.position), self.position.epoch)
            )
            order = torch.randperm(length, generator=generator, device="cpu").tolist()
        return (order[place % length] for place in self._places())


class _Batches(BatchSampler):
    """The rest of a pass, with a seed for each batch. Which worker loads it then makes no difference."""

    sampler: _Share

    def __iter__(self) -> Iterator[list[int]]:
        position = self.sampler.position
        indices, size, skip = iter(self.sampler), self.batch_size, position.given or 0
        origin = positions.seed_of(position), position.epoch, ranks.rank()
        batches = enumerate(iter(lambda: list(itertools.islice(indices, size)), []))
        return (_Seeded(batch, (*origin, at)) for at, batch in itertools.islice(batches, skip, len(self)))


class _GivenBatches(_Batches):
    """For the user's own batch sampler, whose batches are what the ranks share out."""

    def __iter__(self) -> Iterator[list[int]]:
        return (_Seeded(list(held[0]), held._origin) for held in super().__iter__())  # type: ignore[call-overload,attr-defined]


class _Seeded(list[int]):
    def __init__(self, indices: list[int], origin: tuple[int, ...]) -> None:
        super().__init__(indices)
        self._origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker unpickles it just before it loads the batch. With no workers, `save` has the random state.
        return _seed_worker, (list(self), self._origin)


def _seed_worker(indices: list[int], origin: tuple[int, ...]) -> list[int]:
    context.seed_the_cpu(randomness.mix(*origin))
    return indices


class _StreamShare(IterableDataset[Any]):
    """Every rank reads the whole stream and keeps its part. Rank r gets items r, r + n, r + 2n and so on."""

    _nbddp_of_one_rank = True

    def __init__(self, stream: Any, exact: bool, drop_last: bool) -> None:
        self._stream, self._exact, self._drop_last = stream, exact, drop_last

    def __iter__(self) -> Iterator[Any]:
        items, rank, size = iter(self._stream), *ranks.team()
        while turn := list(itertools.islice(items, size)):
            # All ranks see the same last, short turn, so they agree on it without a collective.
            if len(turn) == size or (rank < len(turn) if self._exact else not self._drop_last):
                yield turn[rank % len(turn)]

    def __len__(self) -> int:
        each, extra = divmod(len(self._stream), ranks.team()[1])
        return each + (ranks.team()[0] < extra if self._exact else bool(extra) and not self._drop_last)


_as_started: weakref.WeakKeyDictionary[Any, Glance] = weakref.WeakKeyDictionary()


class Loader(DataLoader[Any]):
    """A DataLoader over one rank's share, whose batches are on that rank's device."""

    limit: int | None = None
    _positions: Sequence[Position] = ()  # for training, and under no_grad; a framework's copy of the loader has none
    _own_generator = False
    _follows_changes = False  # its workers persist without the user having asked
    _is_accelerate_prepared = True  # or accelerate would shard the share

    def __iter__(self) -> Any:
        return self._next_pass() if self._positions else self._start_batches()

    def _start_batches(self) -> Any:
        """A default device is not for torch's own draw of a seed, for the workers, or for batches that are pinned."""
        if torch.empty(0).is_cpu:
            return super().__iter__()
        with torch.device("cpu"):
            batches = super().__iter__()
        return _drawn_on_the_cpu(batches) if self.pin_memory and not self.num_workers else batches

    def _next_pass(self) -> Iterator[Any]:
        position, device, latest = self._positions[not torch.is_grad_enabled()], ranks.device(), positions.latest_batch
        position.per_step = (self.batch_size or 1) * ranks.team()[1]
        given = position.begin_pass()
        if isinstance(self.sampler, _Share):
            self.sampler.position = position
        if self._own_generator:  # torch would draw the workers' seed from the global one, and a resume once more
            self.generator = torch.Generator().manual_seed(
                randomness.mix(positions.seed_of(position), position.epoch, -1)
            )
        self._restart_stale_workers()
        this_pass = self._this_pass = object()
        try:
            batches = self._start_batches()
            for _ in itertools.islice(batches, given if isinstance(self.dataset, IterableDataset) else 0):
                pass
            if position.resume_at is not None:
                positions.rejoin_random_streams()
            latest.drawing()
            for batch in itertools.islice(batches, None if self.limit is None else max(0, self.limit - given)):
                position.given = given = given + 1
                latest.drawn(position)
                yield batch if device.type == "cpu" else to_device(batch, device)
                position.count_pass()
                latest.drawing()
            position.count_pass()
            position.given = None
            latest.drawn(None)
        finally:
            if self._this_pass is this_pass:
                position.left_at, position.given = position.given, None

    def _restart_stale_workers(self) -> None:
        """They have the dataset as it was when they started, and would miss its `set_epoch`."""
        if self._follows_changes and (self not in _as_started or _as_started[self].has_changed()):
            vars(self)["_iterator"] = None
            _as_started[self] = Glance([self.dataset, self.collate_fn])

    def __len__(self) -> int:
        return super().__len__() if self.limit is None else min(super().__len__(), self.limit)


def _drawn_on_the_cpu(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with torch.device("cpu"):
            drawn = list(itertools.islice(batches, 1))
        if not drawn:
            return
        yield drawn.pop()


def loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    exact: bool = False,
    limit: int | None = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """A DataLoader over this rank's share of a dataset, with its batches on this rank's device.

    All ranks get the same number of batches; a few samples are repeated to make it so, or with
    `drop_last=True` left out. An iterable dataset must give the same items on every rank.

    dataset: or a DataLoader, whose dataset and options are then used.
    batch_size: per rank.
    shuffle: a new order for each pass, which depends on the run's seed and the number of the pass alone.
    exact: for evaluation. Each sample comes once, in contiguous blocks in rank order, so ranks may get
        different numbers of batches: gather after the loop, not in it.
    limit: the most batches per pass, for a quick trial.
    loader_options: passed on to DataLoader. `num_workers` is per machine and split over its ranks. A `sampler` or a
        `batch_sampler` is for the whole dataset: all ranks draw the same order from it, and each takes its share.
    """
    options = dict(loader_options)
    if isinstance(dataset, DataLoader):
        given = _options_of(dataset)
        batch_size = given.pop("batch_size") if batch_size is None else given.pop("batch_size") and batch_size
        dataset, options = dataset.dataset, {**given, **options}
    sampler, batches = options.pop("sampler", None), options.pop("batch_sampler", None)
    if isinstance(sampler, DistributedSampler):  # it is a share already
        shuffle, sampler = shuffle or sampler.shuffle, None
    shuffle = options.pop("shuffle", False) or shuffle
    _check_samplers(dataset, batch_size, shuffle, sampler, batches)
    batch_size = 1 if batches is not None else batch_size
    _check(dataset, batch_size, shuffle, exact, limit, options)
    assert batch_size is not None
    ranks.join_group()
    source, device, follows = (
        sampler if batches is None else batches,
        ranks.device(),
        "persistent_workers" not in options,
    )
    options["num_workers"] = math.ceil(options.get("num_workers", 0) / ranks.local_world_size())
    options.setdefault("persistent_workers", options["num_workers"] > 0)
    can_pin = device != accelerator.CPU and accelerator.traits().pins_memory
    # With no workers the dataset may be on the GPU already, and pinning such a batch is an error.
    options.setdefault("pin_memory", can_pin and options["num_workers"] > 0)
    drop_last = bool(options.get("drop_last"))
    if options["num_workers"]:
        options["worker_init_fn"] = workers.StartWorker(options.get("worker_init_fn"))
    else:
        options.pop("prefetch_factor", None)

    is_stream = isinstance(dataset, IterableDataset)
    kind = -1 if is_stream else len(dataset if source is None else source), bool(shuffle), bool(exact)
    shuffle = shuffle or source is not None
    own = [positions.for_new_loader((*kind, evaluates)) for evaluates in (False, True)]
    if own[0].seed is None and context.current is None and (shuffle or options["num_workers"]):
        drawn = int(torch.randint(2**31 - 1, (), device="cpu"))
        own[0].seed = own[1].seed = collectives.broadcast(drawn) if shuffle else 0 if is_stream else drawn
    if is_stream:
        made = Loader(_StreamShare(dataset, exact, drop_last), batch_size, **options)
    else:
        made = Loader(dataset, batch_size, sampler=_Share(dataset, own, drop_last, source), **options)
        vars(made)["batch_sampler"] = (_Batches if batches is None else _GivenBatches)(
            made.sampler, int(batch_size), drop_last
        )
    made.limit, made._positions, made._own_generator = limit, own, options.get("generator") is None
    made._follows_changes = follows and options["num_workers"] > 0
    return made


def _options_of(given: DataLoader[Any]) -> dict[str, Any]:
    if isinstance(given, Loader):
        raise TypeError("This is an nbddp.loader already, and each rank gets its share from it. Use it as it is.")
    names = ("batch_size", "num_workers", "collate_fn", "drop_last", "timeout", "worker_init_fn", "prefetch_factor")
    options = {name: getattr(given, name) for name in (*names, "multiprocessing_context")}
    options.update({name: True for name in ("pin_memory", "persistent_workers") if getattr(given, name)})
    sampler = given.sampler
    if given.batch_size is None and given.batch_sampler is not None:
        options["batch_sampler"] = given.batch_sampler
    elif type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        options["shuffle"] = True
    elif type(sampler) is not SequentialSampler and not isinstance(given.dataset, IterableDataset):
        options["sampler"] = sampler
    return options


def _check_samplers(dataset: Any, batch_size: Any, shuffle: bool, sampler: Any, batches: Any) -> None:
    if sampler is None and batches is None:
        return
    if shuffle or isinstance(dataset, IterableDataset) or (sampler is not None and batches is not None):
        raise ValueError(
            "A sampler or a batch_sampler sets the order of a map-style dataset. Give one, and no shuffle."
        )
    if batches is not None and batch_size is not None:
        raise ValueError("A batch_sampler makes the batches, so leave batch_size out.")
    if not hasattr(batches if sampler is None else sampler, "__len__"):
        raise TypeError("The sampler needs a length, so that all ranks get the same number of batches.")


def _check(dataset: Any, batch_size: Any, shuffle: bool, exact: bool, limit: Any, options: dict[str, Any]) -> None:
    for name, count, least in (("batch_size", batch_size, 1), ("limit", limit or 0, 0)):
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}.")
    if isinstance(dataset, IterableDataset):
        if shuffle:
            raise ValueError(
                "An iterable dataset has no order to shuffle. Shuffle inside it, with one seed on all ranks."
            )
    elif not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"loader takes an IterableDataset, or a dataset with a length and items, not a {type(dataset).__name__}."
        )
    if exact and options.get("drop_last"):
        raise ValueError("exact=True gives every sample once, and drop_last=True leaves some out. Use one of them.")
