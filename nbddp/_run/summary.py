"""As much of a run as a table or a sweep's display needs."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbddp._run.metrics import Metrics

_MOST_CURVES = 12

Points = list[tuple[int, float]]  # steps and means


class Summary(NamedTuple):
    last: dict[str, float]  # of each metric
    steps: int
    value: Any  # None unless it is at hand
    curves: dict[str, Points]


def thinned(metrics: Metrics) -> dict[str, Points]:
    """Those of validation come first."""
    found = sorted(metrics._curves().items(), key=lambda each: not each[0].startswith(("val", "eval")))
    return {
        name: [
            (key << curve.shift, each.total / each.count) for key, each in sorted(curve.stretches.items()) if each.count
        ]
        for name, curve in found[:_MOST_CURVES]
    }
