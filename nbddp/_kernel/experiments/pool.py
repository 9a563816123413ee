"""Divides the devices of a sweep into the places of its trials."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from nbddp._cluster import machine
from nbddp._cluster.nodes.remote_cluster import RemoteCluster, Share
from nbddp._devices.claims import Claim
from nbddp._kernel import options
from nbddp._kernel.gpus import free_gpus
from nbddp._supervisor.plan import Options


def divide(nprocs: Any, devices: Any, most: int | None, count: int, **given: Any) -> tuple[Options, list[Options]]:
    """The options that all trials share, and each place's own. `most` is `max_parallel`."""
    if given["cluster"] is not None:
        places = _on_a_cluster(nprocs, devices, most, count, given)[: min(count, most or count)]
        return places[0], [dataclasses.replace(each, claim=Claim()) for each in places]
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
        _check_pool(devices, size, given)
        places = _on_gpus(devices, size, given)
    elif first.gpus is not None:
        places = _on_gpus(range(first.cluster._gpus_per_node()), size, given)
    else:
        places = [options.resolve(size, "cpu", **given)] * (most or max(1, machine.usable_cores() // size))
    places = places[:wanted]
    places = [dataclasses.replace(each, side_by_side=len(places)) for each in places]
    return places[0], places


def _on_a_cluster(nprocs: Any, devices: Any, most: int | None, count: int, given: dict[str, Any]) -> list[Options]:
    """Each trial is on one node."""
    first = options.resolve(nprocs, None if _is_pool(devices) else devices, **given)
    cluster, size, is_listed = given["cluster"], first.nprocs, _is_pool(devices) and str(devices) != "free"
    if is_listed and cluster._assigns_gpus:
        raise ValueError("This cluster chooses each trial's GPUs. Leave devices out, and set max_parallel.")
    if str(devices) == "free" and not cluster._assigns_gpus:
        options.resolve(size, "free", **given)  # for its errors
        return _on_free_gpus_of_hosts(first, *free_gpus.take_for_trials(cluster, size, min(count, most or count)))
    if is_listed:
        _check_pool(devices, size, given)
    gpus = None if first.gpus is None else len(devices) if is_listed else 0
    listed, places = _on_gpus(devices, size, given) if is_listed else [], []
    for share, slot, slots in cluster._for_trials(size, gpus, most, count):
        place = listed[slot] if is_listed else first
        if first.gpus is not None and not is_listed:
            own = tuple(range(slot * size, (slot + 1) * size))
            place = dataclasses.replace(first, local_gpus=own, gpu_names=tuple(map(str, own)))
        places.append(dataclasses.replace(place, cluster=share, side_by_side=slots))
    return places


def _on_free_gpus_of_hosts(first: Options, by_host: list[dict[int, str]], claim: Claim) -> list[Options]:
    assert isinstance(first.cluster, RemoteCluster)
    size, places = first.nprocs, []
    for node, names in enumerate(by_host):
        for start in range(0, len(names) - size + 1, size):
            own = tuple(names)[start : start + size]
            uuids = tuple(names[gpu] for gpu in own)
            place = dataclasses.replace(first, local_gpus=own, gpu_names=uuids, claimed=(uuids,), claim=claim)
            places.append(
                dataclasses.replace(place, cluster=Share(first.cluster, node), side_by_side=len(names) // size)
            )
    return places


def _check_pool(devices: Any, size: int, given: dict[str, Any]) -> None:
    options.resolve(None, devices, **{**given, "backend": None})  # for its errors
    if len(devices) < size:
        raise ValueError(f"Each trial needs nprocs={size} GPUs, and devices={list(devices)} has fewer.")


def _is_pool(devices: Any) -> bool:
    return devices is not None and str(devices) != "cpu"


def _on_gpus(pool: Sequence[int], size: int, given: dict[str, Any]) -> list[Options]:
    """Where an index is given twice, a trial's ranks still get different GPUs if they can."""
    rounds = sorted(range(len(pool)), key=lambda at: list(pool[:at]).count(pool[at]))
    ordered = [pool[at] for at in rounds]
    return [options.resolve(size, ordered[at : at + size], **given) for at in range(0, len(pool) - size + 1, size)]
