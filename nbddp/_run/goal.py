"""What a sweep's trials are compared by, and what a trial knows of its sweep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Mode = Literal["min", "max"]

FACTS = ("metric", "mode", "directions")  # those of sweep.json and of a trial's run.json that give the goal


class Goal(NamedTuple):
    """A score and its direction. A direction is never guessed: without one, no run is the best."""

    metric: str | None = None  # a logged metric or a key of the returned dict; None is the returned number
    mode: Mode | None = None
    plotted: str | None = None  # the metric that the user named, which in a study need not be the score

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Goal:
        """A study's direction is that of its objective, so it says nothing about a logged metric."""
        metric, mode, directions = map(facts.get, FACTS)
        if mode is None and directions in (["minimize"], ["maximize"]):
            return cls(None, "max" if directions == ["maximize"] else "min", metric)
        return cls(metric, mode, metric)

    @property
    def name(self) -> str:
        return "value" if self.metric is None else self.metric


class TrialInfo(NamedTuple):
    number: int | None  # the study's, or else its place among the sweep's trials; old folders have none
    goal: Goal
    values: Mapping[str, Any] | None = None  # as JSON has them, where `params` has the objects themselves


def check(metric: object, mode: object) -> None:
    if metric is not None and (not isinstance(metric, str) or not metric):
        raise TypeError(f'metric must be the name of what is logged or returned, such as "val_loss", not {metric!r}.')
    if mode is not None and (not isinstance(mode, str) or mode not in ("min", "max")):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
