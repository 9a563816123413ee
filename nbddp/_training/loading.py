"""`loader`: this rank's share of a dataset."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._training import collectives, positions, randomness, ranks
from nbddp._training.batches import to_device
from nbddp._training.positions import Position
from nbddp._transfer import workers


class _Share(DistributedSampler[int]):
    """It asks for the rank as it is used, since it may have been made in the notebook or by another rank.

    Of its base it has only the name, by which Lightning knows not to shard it again.
    """

    _nbddp_of_one_rank = True

    def __init__(self, dataset: Any, own: list[Position], drop_last: bool) -> None:
        self._dataset, self._drop_last = dataset, drop_last
        self._own, self.position = own, own[0]
        _, self._shuffle, self._exact, _ = self.position.kind

    def set_epoch(self, epoch: int) -> None:
        """Not needed, as each pass has a new order. It makes the next pass that of `epoch`."""
        for position in self._own:
            position.epoch, position.peeked_at = epoch, None

    def _places(self) -> range:
        length, rank, size = len(self._dataset), ranks.rank(), ranks.world_size()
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
        if self._shuffle:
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
        items, rank, size = iter(self._stream), ranks.rank(), ranks.world_size()
        while turn := list(itertools.islice(items, size)):
            # All ranks see the same last, short turn, so they agree on it without a collective.
            if len(turn) == size or (rank < len(turn) if self._exact else not self._drop_last):
                yield turn[rank % len(turn)]

    def __len__(self) -> int:
        each, extra = divmod(len(self._stream), ranks.world_size())
        return each + (ranks.rank() < extra if self._exact else bool(extra) and not self._drop_last)


class Loader(DataLoader[Any]):
    """A DataLoader over one rank's share, whose batches are on that rank's device."""

    limit: int | None = None
    _positions: Sequence[Position] = ()  # for training, and under no_grad; a framework's copy of the loader has none
    _own_generator = False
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
        position.per_step = (self.batch_size or 1) * ranks.world_size()
        given = position.begin_pass()
        if isinstance(self.sampler, _Share):
            self.sampler.position = position
        if self._own_generator:  # torch would draw the workers' seed from the global one, and a resume once more
            self.generator = torch.Generator().manual_seed(
                randomness.mix(positions.seed_of(position), position.epoch, -1)
            )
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
    batch_size: int,
    *,
    shuffle: bool = False,
    exact: bool = False,
    limit: int | None = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """A DataLoader over this rank's share of a dataset, with its batches on this rank's device.

    All ranks get the same number of batches; a few samples are repeated to make it so, or with
    `drop_last=True` left out. An iterable dataset must give the same items on every rank.

    batch_size: per rank.
    shuffle: a new order for each pass, which depends on the run's seed and the number of the pass alone.
    exact: for evaluation. Each sample comes once, in contiguous blocks in rank order, so ranks may get
        different numbers of batches: gather after the loop, not in it.
    limit: the most batches per pass, for a quick trial.
    loader_options: passed on to DataLoader. `num_workers` is per machine and split over its ranks.
    """
    _check(dataset, batch_size, shuffle, exact, limit, loader_options)
    ranks.join_group()
    options, device = dict(loader_options), ranks.device()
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
    kind = -1 if is_stream else len(dataset), bool(shuffle), bool(exact)
    own = [positions.for_new_loader((*kind, evaluates)) for evaluates in (False, True)]
    if own[0].seed is None and context.current is None and (shuffle or options["num_workers"]):
        drawn = int(torch.randint(2**31 - 1, (), device="cpu"))
        own[0].seed = own[1].seed = collectives.broadcast(drawn) if shuffle else 0 if is_stream else drawn
    if is_stream:
        made = Loader(_StreamShare(dataset, exact, drop_last), batch_size, **options)
    else:
        made = Loader(dataset, batch_size, sampler=_Share(dataset, own, drop_last), **options)
        vars(made)["batch_sampler"] = _Batches(made.sampler, int(batch_size), drop_last)
    made.limit, made._positions, made._own_generator = limit, own, options.get("generator") is None
    return made


def _check(dataset: Any, batch_size: Any, shuffle: bool, exact: bool, limit: Any, options: dict[str, Any]) -> None:
    for name, count, least in (("batch_size", batch_size, 1), ("limit", limit or 0, 0)):
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}.")
    if isinstance(dataset, DataLoader):
        raise TypeError("loader takes a dataset, not a DataLoader. Pass the DataLoader's .dataset.")
    if isinstance(dataset, IterableDataset):
        if shuffle:
            raise ValueError(
                "An iterable dataset has no order to shuffle. Shuffle inside it, with one seed on all ranks."
            )
    elif not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"loader takes an IterableDataset, or a dataset with a length and items, not a {type(dataset).__name__}."
        )
    for name in ("sampler", "batch_sampler"):
        if options.get(name) is not None:
            raise ValueError(f"loader chooses each rank's samples itself. For a {name} of your own, use a DataLoader.")
    if exact and options.get("drop_last"):
        raise ValueError("exact=True gives every sample once, and drop_last=True leaves some out. Use one of them.")
