"""`loader`: this rank's share of a dataset."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from nbddp._rank import context
from nbddp._training import collectives, ranks
from nbddp._training.batches import to_device

# For each length of dataset, the pass that a new loader starts at. A loader that is made anew for each
# epoch, even over a dataset made anew, then does not repeat its order.
_next_pass: dict[int, int] = {}


class _Share(Sampler[int]):
    """It asks for the rank as it is used, since it may have been made in the notebook or by another rank."""

    _nbddp_of_one_rank = True

    def __init__(self, dataset: Any, shuffle: bool, exact: bool, drop_last: bool) -> None:
        self._dataset, self._shuffle, self._exact, self._drop_last = dataset, shuffle, exact, drop_last
        self._epoch = _next_pass.get(len(dataset), 0) if context.current is not None else 0
        self._seed_outside = 0
        if shuffle and context.current is None:
            self._seed_outside = collectives.broadcast(int(torch.randint(2**31 - 1, (), device="cpu")))

    def set_epoch(self, epoch: int) -> None:
        """Not needed, as each pass has a new order. It makes the next pass that of `epoch`."""
        self._epoch = epoch

    def count_pass(self) -> None:
        if self._shuffle:
            self._epoch = _next_pass[len(self._dataset)] = self._epoch + 1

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
            seed = context.current.seed if context.current is not None else self._seed_outside
            generator = torch.Generator().manual_seed(hash((seed, self._epoch)) % 2**63)
            order = torch.randperm(length, generator=generator, device="cpu").tolist()
        return (order[place % length] for place in self._places())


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
    _peeked_at: int | None = None  # the count of optimizer steps, while a pass has given just one batch

    def __iter__(self) -> Any:
        # A look at one batch is no pass. If only rank 0 took it, the ranks' orders would differ from then on.
        # With an optimizer step since, it was training, and must not get the same batch again.
        if self._peeked_at is not None and (context.current is None or self._peeked_at != context.current.steps):
            self._count_pass()
        self._peeked_at, device = context.current.steps if context.current is not None else 0, ranks.device()
        for batch in itertools.islice(super().__iter__(), self.limit):
            yield batch if device.type == "cpu" else to_device(batch, device)
            if self._peeked_at is not None:
                self._count_pass()

    def _count_pass(self) -> None:
        self._peeked_at = None
        if isinstance(self.sampler, _Share):
            self.sampler.count_pass()

    def __len__(self) -> int:
        return super().__len__() if self.limit is None else min(super().__len__(), self.limit)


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
    # With no workers the dataset may be on the GPU already, and pinning such a batch is an error.
    options.setdefault("pin_memory", device.type == "cuda" and options["num_workers"] > 0)
    drop_last = bool(options.get("drop_last"))
    if isinstance(dataset, IterableDataset):
        made = Loader(_StreamShare(dataset, exact, drop_last), batch_size, **options)
    else:
        made = Loader(dataset, batch_size, sampler=_Share(dataset, shuffle, exact, drop_last), **options)
    made.limit = limit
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
