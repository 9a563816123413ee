"""torchmetrics' metrics. Each rank's counts its own samples, and the notebook's must count them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._transfer.memory.buffers import CPU
from nbddp._transfer.pickling import reducers

NOT_MERGED = "The notebook's {} has only rank 0's samples. Call compute() on all ranks."
_COUNT = "_update_count"

all_ranks_count_all = False  # as in a job with auto=True, so that there is nothing to reset or to add up


def _metrics(objects: Iterable[Any], *, in_cells: bool = False) -> dict[int, Any]:
    """By their place. Between cells, one that computes on each rank alone keeps each rank's samples."""
    if all_ranks_count_all:
        return {}
    modules = {at: obj for at, obj in enumerate(objects) if issubclass(type(obj), torch.nn.Module)}
    classes = {cls for cls in set(map(type, modules.values())) if "torchmetrics.metric.Metric" in reducers.lineage(cls)}
    return {at: obj for at, obj in modules.items() if type(obj) in classes and (obj.sync_on_compute or not in_cells)}


def is_only_metrics(obj: Any) -> bool:
    is_collection = "torchmetrics.collections.MetricCollection" in reducers.lineage(type(obj))
    members = list(obj.children()) if is_collection else [obj]
    return len(_metrics(members, in_cells=True)) == len(members)


def reset(objects: Iterable[Any], *, in_cells: bool = False) -> None:
    """On ranks other than 0, or the samples that the notebook had counted would count once for each rank."""
    for metric in _metrics(objects, in_cells=in_cells).values():
        if internals.find(metric, _COUNT):
            # `compute` gathers these from all ranks, and needs the same dtype and dimensions on each.
            joined = (name for name, how in internals.find(metric, "_reductions", {}).items() if _is_cat(how))
            lists = {name: each for name in joined if isinstance(each := getattr(metric, name), list) and each}
            empty = {name: [torch.atleast_1d(each[0])[:0].clone()] for name, each in lists.items()}
            metric.reset()
            for name, value in empty.items():
                setattr(metric, name, value)


def _is_cat(reduce: Any) -> bool:
    return getattr(reduce, "__name__", None) == "dim_zero_cat"


def read(objects: Iterable[Any], *, in_cells: bool = False) -> dict[int, dict[str, Any]]:
    return {
        at: {name: _moved(getattr(metric, name), CPU) for name in (*internals.find(metric, "_reductions", ()), _COUNT)}
        for at, metric in _metrics(objects, in_cells=in_cells).items()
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
                merged[name] = [*own, *(each for part in _moved(theirs, metric.device) for each in part)]
            elif reduce is not None and not _is_cat(reduce):
                merged[name] = reduce(torch.stack([own, *(each.to(own.device) for each in theirs)]))
            else:
                failed.append(type(metric).__name__)
        if states and type(metric).__name__ not in failed:
            count = sum(each[_COUNT] for each in states) + getattr(metric, _COUNT)
            for name, value in {**merged, _COUNT: count, "_computed": None}.items():
                setattr(metric, name, value)
    return list(dict.fromkeys(failed))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device) if isinstance(value, torch.Tensor) else value
