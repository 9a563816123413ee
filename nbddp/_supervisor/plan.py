"""All that a supervisor needs to start a job's ranks. It can be sent to another process."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from nbddp._cluster.base import Cluster
from nbddp._devices.claims import Claim
from nbddp._protocol import messages


@dataclass(frozen=True)
class Options:
    cluster: Cluster
    nprocs: int  # on each node
    local_gpus: tuple[int, ...] | None  # each local rank's, as an index into the node's visible GPUs
    backend: str
    timeout: float | None
    seed: int | None
    deterministic: bool
    env: dict[str, str]
    gpu_names: tuple[str, ...] = ()  # of the different local GPUs; so a change of the visible ones shows
    note: str = ""  # on a choice that the user may not expect
    side_by_side: int = 1  # jobs like this one that share the machine's cores
    least_free: int = 0  # for devices="free", until its GPUs are chosen; `local_gpus` are then the most that it can use
    claim: Claim = field(default_factory=Claim, compare=False)  # on the chosen ones
    claimed: tuple[tuple[str, ...], ...] = field(default=(), compare=False)  # on a cluster, each node's chosen ones

    @property
    def size(self) -> int:
        return self.nprocs * self.cluster.nodes

    @property
    def gpus(self) -> tuple[int, ...] | None:
        """By rank."""
        return None if self.local_gpus is None else self.local_gpus * self.cluster.nodes

    @property
    def where(self) -> str:
        ranks, gpus = f"{self.size} rank{'s' if self.size > 1 else ''}", self.local_gpus
        devices = "the CPU" if gpus is None else f"GPU{'s' if len(gpus) > 1 else ''} {', '.join(map(str, gpus))}"
        return f"{ranks} on {devices}" + ("" if self.cluster._is_this_machine else f" of {self.cluster._where()}")


@dataclass(frozen=True)
class FolderOptions:
    """What the user asked of the folder."""

    run_dir: str | None = None
    resume: bool | str = False
    overwrite: bool = False
    goes_on: str | None = None  # for a later cell in the folder of an earlier one, the id of their run
    awaits_restore: bool = False  # for such a cell: the run was resumed, and has neither restored nor saved since
    keeps_result: bool = False  # with `overwrite`, until there is a better one
    is_needed: bool = False  # for the result, so one is made if none is named


class Plan(NamedTuple):
    """All that ranks start from, as it was when the user launched."""

    options: Options
    surroundings: messages.Surroundings
    imports: Collection[str]  # that the job will make, as far as the kernel can tell
    authkey: bytes = b""  # the kernel's, which a multiprocessing.Manager asks for
    max_restarts: int = 0
    restarts: int = 0  # so far
