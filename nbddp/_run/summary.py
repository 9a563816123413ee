"""As much of a run as a table or a sweep's display needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from nbddp._run.metrics import Metrics

_MOST_CURVES = 12
_BOOKKEEPING = ("epoch", "step", "global_step", "iteration", "lr", "learning_rate")

Points = list[tuple[int, float]]  # steps and means


class Summary(NamedTuple):
    last: dict[str, float]  # of each metric
    steps: int
    value: Any  # None unless it is at hand
    curves: dict[str, Points]


def by_interest(names: Iterable[str], first: str | None = None) -> list[str]:
    """`first`, the metrics of validation, the losses, the others, and at last counters and the learning rate."""

    def place(name: str) -> tuple[bool, ...]:
        is_bookkeeping = name.rpartition("/")[2].lower() in _BOOKKEEPING
        return name != first, is_bookkeeping, not name.startswith(("val", "eval")), "loss" not in name

    return sorted(names, key=place)


def thinned(metrics: Metrics, first: str | None = None) -> dict[str, Points]:
    """The curves that are of most interest."""
    curves = metrics._curves()
    found = [(name, curves[name]) for name in by_interest(curves, first)]
    return {
        name: [
            (key << curve.shift, each.total / each.count) for key, each in sorted(curve.stretches.items()) if each.count
        ]
        for name, curve in found[:_MOST_CURVES]
    }
