"""Gives each DeviceMesh new process groups after the old ones were replaced, so that what is sharded on it goes on."""

from __future__ import annotations

import gc
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from nbddp._compat import internals
from nbddp._devices import object_collectives

Row = tuple[int, ...]  # the ranks of one group


def reconnect() -> None:
    """A collective."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_common")
    everything = gc.get_objects()
    meshes = {id(obj): (obj, _rows(obj)) for obj in everything if issubclass(type(obj), DeviceMesh)}.values()
    users = [obj for obj in everything if issubclass(type(obj), internals.find(fsdp, "DataParallelMeshInfo", ()))]
    del everything
    wanted = object_collectives.gather({row for _, rows in meshes for row in rows})
    everyone = tuple(range(dist.get_world_size()))
    groups = {row: dist.group.WORLD if row == everyone else dist.new_group(row) for row in sorted(set().union(*wanted))}
    for mesh, _ in meshes:
        internals.find(mesh, "_pg_registry", {}).clear()
    for mesh, rows in meshes:
        if rows:
            _connect(mesh, [groups[row] for row in rows])
    for info in users:  # FSDP looks its groups up once
        info.__post_init__()


def _rows(mesh: DeviceMesh) -> list[Row]:
    """The groups that this rank is in, one for each dimension."""
    if not vars(mesh).get("_dim_group_names") and not vars(mesh).get("_dim_group_infos"):
        return []
    grid = mesh.mesh
    if not (found := (grid == dist.get_rank()).nonzero().tolist()):
        return []
    at = found[0]
    return [tuple(sorted(grid[(*at[:dim], slice(None), *at[dim + 1 :])].tolist())) for dim in range(grid.dim())]


def _connect(mesh: DeviceMesh, groups: list[Any]) -> None:
    own = vars(mesh)
    if "_dim_group_infos" in own:  # before torch 2.8
        tag = internals.find(distributed_c10d, "_get_group_tag", lambda _: "")
        own["_dim_group_infos"] = [(tag(each), dist.get_process_group_ranks(each), each.group_name) for each in groups]
        return
    own["_dim_group_names"] = [each.group_name for each in groups]
    for holder in (mesh, own.get("_root_mesh")):
        internals.find(holder, "_pg_registry", {}).update({each.group_name: each for each in groups})
