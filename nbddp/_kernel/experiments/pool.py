"""Divides the devices of a sweep into the places of its trials."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from nbddp._cluster import machine
from nbddp._kernel import options
from nbddp._kernel.gpus import free_gpus
from nbddp._supervisor.plan import Options


def divide(nprocs: Any, devices: Any, most: int | None, count: int, **given: Any) -> tuple[Options, list[Options]]:
    """The options that all trials share, and each place's own. `most` is `max_parallel`."""
    if given["cluster"] is not None:
        first = options.resolve(nprocs, None if _is_pool(devices) else devices, **given)
        if _is_pool(devices) and str(devices) != "free":
            raise ValueError("On a cluster Ray chooses each trial's GPUs. Leave devices out, and set max_parallel.")
        cluster, fits = given["cluster"]._for_trials(first.nprocs, on_gpus=first.gpus is not None)
        first = dataclasses.replace(first, cluster=cluster)
        return first, [first] * min(count, most or max(1, fits))
    first = options.resolve(nprocs, "cpu" if _is_pool(devices) else devices, **{**given, "backend": None})
    size, wanted = first.nprocs, min(count, most or count)
    if str(devices) == "free":
        options.resolve(size, "free", **given)  # for its errors
        free = free_gpus.take(size, size * wanted, in_groups_of=size)
        places = [
            dataclasses.replace(each, gpu_names=tuple(free.names[gpu] for gpu in each.local_gpus or ()))
            for each in _on_gpus(list(free.names), size, given)
        ]
        places = [dataclasses.replace(each, side_by_side=len(places)) for each in places]
        return dataclasses.replace(places[0], claim=free.claim), places
    if _is_pool(devices):
        options.resolve(None, devices, **{**given, "backend": None})  # for its errors
        if len(devices) < size:
            raise ValueError(f"Each trial needs nprocs={size} GPUs, and devices={list(devices)} has fewer.")
        places = _on_gpus(devices, size, given)
    elif first.gpus is not None:
        places = _on_gpus(range(first.cluster._gpus_per_node()), size, given)
    else:
        places = [options.resolve(size, "cpu", **given)] * (most or max(1, machine.usable_cores() // size))
    places = places[:wanted]
    places = [dataclasses.replace(each, side_by_side=len(places)) for each in places]
    return places[0], places


def _is_pool(devices: Any) -> bool:
    return devices is not None and str(devices) != "cpu"


def _on_gpus(pool: Sequence[int], size: int, given: dict[str, Any]) -> list[Options]:
    """Where an index is given twice, a trial's ranks still get different GPUs if they can."""
    rounds = sorted(range(len(pool)), key=lambda at: list(pool[:at]).count(pool[at]))
    ordered = [pool[at] for at in rounds]
    return [options.resolve(size, ordered[at : at + size], **given) for at in range(0, len(pool) - size + 1, size)]
