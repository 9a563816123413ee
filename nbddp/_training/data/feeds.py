"""What a source of batches gives one pass, and the plain DataLoaders that do its loading."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from nbddp._training import positions, randomness
from nbddp._training.positions import Position
from nbddp._transfer.memory import workers
from nbddp._transfer.state.glance import Glance

_PASSED_ON = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context")


class Layout(enum.Enum):
    """How the rows that the ranks get lie in one process's pass."""

    BLOCKS = enum.auto()  # all of rank 0's, then all of rank 1's
    BY_STEP = enum.auto()  # at each step rank 0's batch, then rank 1's
    INTERLEAVED = enum.auto()  # at each step the first row of every rank, then the second
    OWN = enum.auto()  # the source has split itself


class Step(NamedTuple):
    batch: Any
    rows: int
    repeats: int = 0  # of the last rows, which only fill the step up
    trimmed: Callable[[], Any] | None = None  # gives the batch without them, if some rows are left


@dataclass
class Feed:
    steps: Iterator[Step]
    layout: Layout
    skipped: int = 0  # of the batches that a resume leaves out, those that were not even loaded
    is_sequential: bool = False  # nothing says that it is shuffled
    digest: int | None = None  # of its order, if that must be the same on all ranks
    may_be_uneven: bool = False  # the ranks may get different numbers of batches
    count: int | None = None  # this rank's batches, if that is known
    read_ahead: int = 1  # how many batches may be loaded before they are needed
    stand_in: Callable[[], Any] | None = None  # a batch for a rank that gets no batch, if there is such a rank


class Engines:
    """Builds the DataLoader of each pass, and keeps one whose workers persist for the next."""

    def __init__(self) -> None:
        self._idle: tuple[DataLoader[Any], Glance | None] | None = None

    def take(self, loader: Any, build: Callable[[], DataLoader[Any]]) -> tuple[DataLoader[Any], Glance | None]:
        """Two passes that are open at once get an engine each."""
        idle, self._idle = self._idle, None
        # Workers have the dataset as it was when they started, and would miss its `set_epoch`.
        if idle is not None and (idle[1] is None or not idle[1].has_changed()):
            return idle
        return build(), Glance([loader.dataset, loader.collate_fn]) if loader.recipe.follows_changes else None

    def give_back(self, taken: tuple[DataLoader[Any], Glance | None]) -> None:
        if taken[0].persistent_workers:
            self._idle = taken


def engine(loader: Any, dataset: Any, **options: Any) -> DataLoader[Any]:
    """A plain DataLoader with the workers and the other options of `loader`."""
    own = {name: getattr(loader, name) for name in (*_PASSED_ON, "persistent_workers", "collate_fn")}
    if loader.num_workers:
        own["worker_init_fn"] = workers.StartWorker(loader.worker_init_fn)
    return DataLoader(dataset, **{**own, **options})


def start(made: DataLoader[Any], position: Position, *more: int) -> Iterator[Any]:
    """Its iterator. torch would draw the workers' seed from the global generator, and a resume would once more."""
    made.generator = torch.Generator().manual_seed(
        randomness.mix(positions.seed_of(position), position.epoch, -1, *more)
    )
    if torch.empty(0).is_cpu:
        return iter(made)
    # A default device is not for torch's own draw of a seed, for the workers, or for batches that are pinned.
    with torch.device("cpu"):
        batches = iter(made)
    return _drawn_on_the_cpu(batches) if made.pin_memory and not made.num_workers else batches


def _drawn_on_the_cpu(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with torch.device("cpu"):
            drawn = list(itertools.islice(batches, 1))
        if not drawn:
            return
        yield drawn.pop()


def even_parts(length: int, count: int) -> list[range]:
    """Contiguous, and the longer ones first."""
    each, extra = divmod(length, count)
    ends = [at * each + min(at, extra) for at in range(count + 1)]
    return [range(*pair) for pair in itertools.pairwise(ends)]
