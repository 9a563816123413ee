"""`loader`: this rank's share of a dataset."""

from __future__ import annotations

import itertools
import math
import numbers
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from nbddp._rank import context
from nbddp._training import collectives, ranks
from nbddp._training.batches import to_device


class _Order:
    """The order of each pass over a dataset, the same on all ranks."""

    def __init__(self, dataset: Any) -> None:
        if context.current is not None:
            self._seed = context.current.seed
        else:
            self._seed = collectives.broadcast(int(torch.randint(2**31 - 1, (), device="cpu")))
        self._passes = _passes_over(dataset) if context.current is not None else [0]

    def set_epoch(self, epoch: int) -> None:
        self._passes[0] = epoch

    def next(self, length: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(hash((self._seed, self._passes[0])) % 2**63)
        self._passes[0] += 1
        return torch.randperm(length, generator=generator, device="cpu")


_passes: dict[int, list[int]] = {}


def _passes_over(dataset: Any) -> list[int]:
    """Counted per dataset, so that a loader made anew for each epoch does not repeat its order."""
    if id(dataset) not in _passes:
        try:
            weakref.finalize(dataset, _passes.pop, id(dataset), None)
        except TypeError:
            return [0]  # a plain list, whose id another object could take over unnoticed
        _passes[id(dataset)] = [0]
    return _passes[id(dataset)]


class _Share(Sampler[int]):
    _nbddp_of_one_rank = True

    def __init__(self, dataset: Any, shuffle: bool, exact: bool, drop_last: bool) -> None:
        self._dataset, self._exact, self._drop_last = dataset, exact, drop_last
        self._rank, self._size = ranks.rank(), ranks.world_size()
        self._order = _Order(dataset) if shuffle else None

    def set_epoch(self, epoch: int) -> None:
        """Not needed, as each pass has a new order. It makes the next pass that of `epoch`."""
        if self._order is not None:
            self._order.set_epoch(epoch)

    def _places(self) -> range:
        length = len(self._dataset)
        if self._exact:
            each, extra = divmod(length, self._size)
            start = self._rank * each + min(self._rank, extra)
            return range(start, start + each + (self._rank < extra))
        # Interleaved, so that the ranks' batches at one step are together one process's batch.
        each = length // self._size if self._drop_last else math.ceil(length / self._size)
        return range(self._rank, each * self._size, self._size)

    def __len__(self) -> int:
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        length, places = len(self._dataset), self._places()
        if self._order is None or not length:
            yield from (place % length for place in places)
        else:
            order = self._order.next(length).tolist()
            yield from (order[place % length] for place in places)


class _StreamShare(IterableDataset[Any]):
    """Every rank reads the whole stream and keeps its part. Rank r gets items r, r + n, r + 2n and so on."""

    _nbddp_of_one_rank = True

    def __init__(self, stream: Any, exact: bool, drop_last: bool) -> None:
        self._stream, self._exact, self._drop_last = stream, exact, drop_last
        self._rank, self._size = ranks.rank(), ranks.world_size()

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._stream)
        while turn := list(itertools.islice(items, self._size)):
            # All ranks see the same last, short turn, so they agree on it without a collective.
            short = len(turn) < self._size
            if not short or (self._rank < len(turn) if self._exact else not self._drop_last):
                yield turn[self._rank % len(turn)]

    def __len__(self) -> int:
        each, extra = divmod(len(self._stream), self._size)
        return each + (self._rank < extra if self._exact else bool(extra) and not self._drop_last)


class Loader(DataLoader[Any]):
    """A DataLoader over one rank's share, whose batches are on that rank's device."""

    limit: int | None
    device: torch.device

    def __iter__(self) -> Any:
        for batch in itertools.islice(super().__iter__(), self.limit):
            yield batch if self.device.type == "cpu" else to_device(batch, self.device)

    def __len__(self) -> int:
        return min(super().__len__(), math.inf if self.limit is None else self.limit)  # type: ignore[return-value]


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
    options.setdefault("pin_memory", device.type == "cuda")
    drop_last = bool(options.get("drop_last"))
    if isinstance(dataset, IterableDataset):
        made = Loader(_StreamShare(dataset, exact, drop_last), batch_size, **options)
    else:
        made = Loader(dataset, batch_size, sampler=_Share(dataset, shuffle, exact, drop_last), **options)
    made.limit, made.device = limit, device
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
