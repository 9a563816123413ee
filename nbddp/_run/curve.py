"""A metric, thinned for drawing as it comes in. Each stretch of steps keeps its extremes, so no spike is lost."""

from __future__ import annotations

import math
from dataclasses import dataclass

_MOST_STRETCHES = 160


@dataclass(slots=True)
class Stretch:
    total: float = 0.0
    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    broken: bool = False  # a value was NaN or infinite

    def join(self, other: Stretch) -> None:
        self.total, self.count = self.total + other.total, self.count + other.count
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.broken |= other.broken


class Curve:
    def __init__(self) -> None:
        self.stretches: dict[int, Stretch] = {}  # by step >> shift
        self.shift = 0
        self.last_step = -(2**63)
        self.first_broken: tuple[int, float] | None = None  # the step, and the value that was not finite
        self._last_total, self._last_count = 0.0, 0

    @property
    def last(self) -> float:
        """The mean of what the ranks have logged at the highest step."""
        return self._last_total / self._last_count

    def add(self, step: int, value: float) -> None:
        if step > self.last_step or not self._last_count:
            self.last_step, self._last_total, self._last_count = step, value, 1
        elif step == self.last_step:
            self._last_total += value
            self._last_count += 1
        stretch = self.stretches.get(step >> self.shift) or self._open(step)
        if math.isfinite(value):
            stretch.total += value
            stretch.count += 1
            if value < stretch.low:
                stretch.low = value
            if value > stretch.high:
                stretch.high = value
        else:
            stretch.broken = True
            if self.first_broken is None or step < self.first_broken[0]:
                self.first_broken = step, value

    def _open(self, step: int) -> Stretch:
        while len(self.stretches) >= _MOST_STRETCHES:
            halved: dict[int, Stretch] = {}
            for key, stretch in self.stretches.items():
                halved.setdefault(key >> 1, Stretch()).join(stretch)
            self.stretches, self.shift = halved, self.shift + 1
        return self.stretches.setdefault(step >> self.shift, Stretch())
