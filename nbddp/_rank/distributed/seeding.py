"""What a rank knows of its seeding, and of the data orders that follow from it without `nbddp.loader`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Seeding:
    """One event. Two calls of `torch.manual_seed(42)` are two of these."""

    manual: int | None = None  # None for the run's own seed


latest = Seeding()
# For a DistributedSampler whose `set_epoch` nobody calls: the passes trained on, by the sampler's length and seed.
# None in a run that goes on from a checkpoint without these counts, whose epochs all had one order.
sampler_epochs: Counter[tuple[int, int]] | None = Counter()


def note(manual: int | None) -> None:
    """The job has called `torch.manual_seed`, or with None, has been given the run's seed."""
    global latest, sampler_epochs
    latest = Seeding(manual)
    if manual is None:
        sampler_epochs = Counter()
