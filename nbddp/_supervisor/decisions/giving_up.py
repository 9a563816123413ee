"""When a sweep gives up: once trials with no varied value in common have failed alike, and none did better."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

FIRST_FEW = 3


def choose_probes(trials: Sequence[Mapping[str, str]]) -> list[int]:
    """Give the middle and the last of the trials that differ from the first in every varied value.

    Each trial has a digest for each of its values.
    """
    first = trials[0]
    varied = {name for trial in trials for name in (*trial, *first) if trial.get(name) != first.get(name)}
    opposite = [at for at, trial in enumerate(trials) if all(trial.get(name) != first.get(name) for name in varied)]
    return sorted({opposite[(len(opposite) - 1) // 2], opposite[-1]}) if opposite else []


class EarlyStop:
    """If the first few trials fail alike, the probes go next. They tell a fault in the code from one bad value."""

    def __init__(self, count: int, probes: Sequence[int] | None, *, has_results: bool) -> None:
        """`probes` is None for a study, whose values are known only as its trials end."""
        self._first_few, self._probes = range(min(count, FIRST_FEW)), probes
        self._failed: dict[int, Mapping[str, Any]] = {}  # each trial's values
        self._cause: object = None
        self._is_ruled_out = has_results

    def record(self, index: int, cause: object, values: Mapping[str, Any]) -> None:
        """Note a trial's end. `cause` is None unless it failed, and equal for failures that are alike."""
        self._cause = self._cause or cause
        if cause is None or cause != self._cause:
            self._is_ruled_out = True
        else:
            self._failed[index] = values

    @property
    def have_all_failed(self) -> bool:
        """Whether the first few, and all others that have ended, failed alike."""
        return not self._is_ruled_out and all(index in self._failed for index in self._first_few)

    @property
    def is_hopeless(self) -> bool:
        if not self.have_all_failed:
            return False
        if self._probes is not None:
            return bool(self._probes) and all(index in self._failed for index in self._probes)
        first, others = self._failed[0], (each for index, each in self._failed.items() if index)
        return any(all(other.get(name) != first[name] for name in first) for other in others)

    def take_next(self, waiting: list[int]) -> int:
        """Remove and give the trial that is to start now. Otherwise they go from the list's end."""
        if self.have_all_failed:
            for index in self._probes or ():
                if index in waiting:
                    waiting.remove(index)
                    return index
        return waiting.pop()

    def explanation(self) -> str:
        first, more = len(self._first_few), len(self._failed) - len(self._first_few)
        who = "The only trial failed" if first == 1 else f"The first {first} trials all failed in this way"
        return f"{who}{f', as did {more} more' if more else ''}, so the sweep has ended."
