"""Gives its epochs to a DistributedSampler whose `set_epoch` nobody calls, which would repeat one order."""

from __future__ import annotations

import weakref
from typing import Any

from torch.utils.data import DistributedSampler

from nbddp._rank.distributed import seeding


class SamplerEpochs:
    """The epoch is the number of passes that were trained on, so a look at one batch or an evaluation is none."""

    def __init__(self) -> None:
        self._own: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # None: the loop sets it
        self._lent: list[tuple[Any, int, int]] = []

    def note_set(self, sampler: Any) -> None:
        self._own[sampler] = None

    def give(self, sampler: Any) -> tuple[tuple[int, int], int] | None:
        """Before a pass. Returns the key in `seeding.sampler_epochs` and the count there, if the sampler takes one."""
        counts = seeding.sampler_epochs
        if counts is None or not isinstance(sampler, DistributedSampler) or "epoch" not in vars(sampler):
            return None
        lent = next((each for each in self._lent if each[0] is sampler), None)
        own = sampler.epoch if lent is None or sampler.epoch != lent[2] else lent[1]
        if self._own.setdefault(sampler, own) != own:
            self._own[sampler] = None
            return None
        key = int(getattr(sampler, "total_size", 0)), int(getattr(sampler, "seed", 0))
        sampler.epoch = own + counts[key]
        self._lent = [*(each for each in self._lent if each[0] is not sampler), (sampler, own, sampler.epoch)]
        return key, counts[key]

    def take_back(self) -> None:
        """Once the order is drawn. The sampler is the user's, and may go back to the notebook."""
        for sampler, own, given in self._lent:
            if sampler.epoch == given:
                sampler.epoch = own
        self._lent = []
