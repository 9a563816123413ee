"""The variables by which Slurm and MPI tell a process which task it is. Frameworks believe them, Lightning above all.

A kernel or an agent that is itself such a task would pass its own on to all ranks.
"""

from __future__ import annotations

from collections.abc import Mapping

_PREFIXES = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NPROCS", "SLURM_NTASKS", "SLURM_TASK"),
    *("SLURM_STEP", "PMI_", "PMIX_", "OMPI_COMM_WORLD_"),
)


def without(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_PREFIXES)}
