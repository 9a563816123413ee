"""torchmetrics' metrics. Each rank's counts its own samples, and the notebook's must count them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._transfer import reducers

_COUNT = "_update_count"


def _metrics(objects: Iterable[Any]) -> dict[int, Any]:
    """By their place."""
    modules = {at: obj for at, obj in enumerate(objects) if issubclass(type(obj), torch.nn.Module)}
    classes = {cls for cls in set(map(type, modules.values())) if "torchmetrics.metric.Metric" in reducers.lineage(cls)}
    return {at: obj for at, obj in modules.items() if type(obj) in classes}


def reset(objects: Iterable[Any]) -> None:
    """On ranks other than 0, or the samples that the notebook had counted would count once for each rank."""
    for metric in _metrics(objects).values():
        if internals.find(metric, _COUNT):
            metric.reset()


def read(objects: Iterable[Any]) -> dict[int, dict[str, Any]]:
    return {
        at: {name: getattr(metric, name) for name in (*internals.find(metric, "_reductions", ()), _COUNT)}
        for at, metric in _metrics(objects).items()
        if internals.find(metric, _COUNT)
    }


def merge(objects: Sequence[Any], others: Sequence[dict[int, dict[str, Any]]]) -> list[str]:
    """Add the other ranks' states to rank 0's, as `compute` does. Gives the classes for which that is not possible."""
    failed = []
    for at, metric in _metrics(objects).items():
        states, merged = [each[at] for each in others if at in each], {}
        for name, reduce in internals.find(metric, "_reductions", {}).items() if states else ():
            own, theirs = getattr(metric, name), [each[name] for each in states]
            if isinstance(own, list):
                merged[name] = [*own, *(_moved(each, metric.device) for part in theirs for each in part)]
            elif reduce is not None and reduce.__name__ != "dim_zero_cat":
                merged[name] = reduce(torch.stack([own, *(each.to(own.device) for each in theirs)]))
            else:
                failed.append(type(metric).__name__)
        if states and type(metric).__name__ not in failed:
            count = sum(each[_COUNT] for each in states) + getattr(metric, _COUNT)
            for name, value in {**merged, _COUNT: count, "_computed": None}.items():
                setattr(metric, name, value)
    return list(dict.fromkeys(failed))


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
