"""Checks a launch's options, before anything starts, and settles what they leave open."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import resource
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbddp._cluster import machine
from nbddp._cluster.base import Cluster
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.local import ThisMachine
from nbddp._cluster.nodes.node import NodeLost
from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._compat import debug_log
from nbddp._devices import accelerator, backends, visible
from nbddp._kernel.gpus import free_gpus
from nbddp._run.errors import WorkerError
from nbddp._supervisor import trackers
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._transfer.memory import free_memory

DISPLAYS = ("auto", "widget", "html", "text", "none")

_PER_RANK = 64 << 20  # bytes that a rank needs before any model
_SET_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def check_platform() -> None:
    if "NBDDP_RANK_OF" in os.environ:
        raise RuntimeError(
            "A launch cannot start inside a rank: this code already runs on each of them. Call the function "
            "directly. If a module launches as it is imported, put that under `if __name__ == '__main__':`."
        )
    try:
        os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError(
            "The notebook's working directory was deleted, and the ranks start in it. Change to another, or to the "
            "new one of the same name, with %cd or os.chdir and its whole path."
        ) from None
    if (method := os.environ.get("NBDDP_START_METHOD", "fork")) not in ("fork", "exec"):
        raise ValueError(f"NBDDP_START_METHOD must be 'fork' or 'exec', not {method!r}.")
    debug_log.switch("kernel")
    if not dist.is_available():
        raise RuntimeError(f"This build of torch ({torch.__version__}) has no torch.distributed. Install another.")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def check_bring_back(asked: Any, in_place: object) -> bool | list[str]:
    if not isinstance(asked, bool) and not (
        isinstance(asked, (list, tuple, set)) and all(isinstance(each, str) for each in asked)
    ):
        raise TypeError(f'bring_back must be True, False or a list of names, such as ["history"], not {asked!r}.')
    if asked and in_place is False:
        raise ValueError("bring_back updates the notebook, and in_place=False leaves it as it is. Choose one.")
    return asked if isinstance(asked, bool) else list(asked)


def check_seed(seed: Any) -> int | None:
    if seed is not None and not _is_whole(seed):
        raise TypeError(f"seed must be a whole number, such as seed=0, not {seed!r}.")
    if seed is not None and not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}.")
    return None if seed is None else int(seed)


def check_restarts(count: Any) -> int:
    if not _is_whole(count) or count < 0:
        raise ValueError(f"max_restarts must be a whole number, 0 or more, not {count!r}.")
    return int(count)


def check_count(name: str, count: Any) -> int | None:
    if count is not None and (not _is_whole(count) or count < 1):
        raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}.")
    return None if count is None else int(count)


def check_folder(run_dir: Any, resume: Any, overwrite: Any) -> FolderOptions:
    if run_dir is not None and (not isinstance(run_dir, (str, os.PathLike)) or not os.fspath(run_dir)):
        raise TypeError(f'run_dir must be a path, such as "runs/first", not {run_dir!r}.')
    if not isinstance(resume, (bool, str, os.PathLike)) or resume == "":
        raise TypeError(f"resume must be True, False, or the path of a run or a checkpoint, not {resume!r}.")
    check_flag("overwrite", overwrite)
    if run_dir is None and (resume is True or overwrite):
        raise ValueError(f"{'overwrite' if overwrite else 'resume'}=True needs a run_dir, to say which run is meant.")
    if resume is True and overwrite:
        raise ValueError("resume=True goes on with a run, and overwrite=True deletes it. Choose one.")
    return FolderOptions(
        None if run_dir is None else os.fspath(run_dir),
        resume if isinstance(resume, bool) else os.fspath(resume),
        overwrite,
    )


def check_detachable(targets: Sequence[trackers.Target]) -> None:
    if not all(each.by_name for each in targets):
        raise ValueError(
            'A detached run goes on without the notebook\'s objects, so log_to can only be "tensorboard" or "wandb".'
        )


def check_display(display: object) -> str:
    name = "display"
    if display is None:
        name, display = "NBDDP_DISPLAY", os.environ.get("NBDDP_DISPLAY") or "auto"
    if not isinstance(display, str) or display not in DISPLAYS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, DISPLAYS))}, not {display!r}.")
    return display


def resolve(
    nprocs: Any = None,
    devices: Any = None,
    backend: Any = None,
    timeout: Any = None,
    seed: Any = None,
    deterministic: Any = False,
    env: Any = None,
    cluster: Any = None,
) -> Options:
    """It neither waits nor claims: `free_gpus.choose` does, once all else is checked."""
    if nprocs is not None and not _is_whole(nprocs):
        raise TypeError(f"nprocs must be a whole number, such as nprocs=4, not {nprocs!r}.")
    if nprocs is not None and nprocs < 1:
        raise ValueError(f"nprocs must be at least 1, not {nprocs}. Leave it out for one rank per GPU.")
    place: Cluster = check_cluster(cluster) or ThisMachine()
    try:
        if cluster is not None:
            cluster._reach()
        if str(devices) == "free" and not _assigns_gpus(place):
            most = list(range(free_gpus.candidates(nprocs or 1, cluster)))[:nprocs]
            at_most = resolve(None, most, backend, timeout, seed, deterministic, env, cluster)
            return dataclasses.replace(at_most, least_free=int(nprocs or 1))
        devices = None if str(devices) == "free" else devices  # a scheduler gives out only free ones
        gpus = None if str(devices) == "cpu" else _gpus(devices, nprocs, _gpu_count(place, devices, nprocs))
    except (StartError, NodeLost) as error:
        raise WorkerError(str(error)) from None
    note = ""
    if place._is_this_machine and not accelerator.traits().has_collectives and str(devices) != "cpu":
        if (nprocs or 1) > 1 and devices is None:
            note = f"Several ranks cannot share the {visible.platform()} GPU, so they run on the CPU. nprocs=1 uses it."
        elif gpus is not None and len(gpus) > 1:
            raise ValueError(f'Ranks cannot share the {visible.platform()} GPU. Use nprocs=1, or devices="cpu".')
    names = visible.devices() if gpus is not None and place._is_this_machine else None
    if place._is_this_machine:
        _check_limits(len(gpus) if gpus is not None else int(nprocs or 1))
    return Options(
        cluster=place,
        nprocs=len(gpus) if gpus is not None else int(nprocs or 1),
        local_gpus=gpus,
        backend=_backend(backend, gpus, remote=not place._is_this_machine),
        timeout=_timeout(timeout),
        seed=check_seed(seed),
        deterministic=check_flag("deterministic", deterministic),
        env=_env(env),
        gpu_names=tuple(str(index) if names is None else names[index] for index in dict.fromkeys(gpus or ())),
        note=note,
    )


def check_cluster(cluster: object) -> RemoteCluster | None:
    if cluster is not None and not isinstance(cluster, RemoteCluster):
        raise TypeError(f"cluster must be an nbddp.SlurmCluster, SSHCluster or RayCluster, not {cluster!r}.")
    return cluster


def _assigns_gpus(place: Cluster) -> bool:
    return isinstance(place, RemoteCluster) and place._assigns_gpus


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_limits(ranks: int) -> None:
    if ranks <= 8:
        return
    cores, descriptors = machine.usable_cores(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limits = {
        f"its {cores} cores": max(64, 4 * cores),
        "its free memory": free_memory.free() // _PER_RANK,
        f"`ulimit -n` at {descriptors}": (descriptors - 100) // 8 if descriptors > 0 else ranks,
    }
    why = min(limits, key=limits.__getitem__)
    if ranks > limits[why]:
        raise ValueError(
            f"{ranks:,} ranks are too many: with {why}, this machine can run {limits[why]:.0f}. Lower nprocs."
        )


def _gpu_count(place: Cluster, devices: Any, nprocs: int | None) -> int:
    """Whether a cluster can supply what is asked for shows as it is reserved, since it may grow."""
    count = place._gpus_per_node()
    if place._is_this_machine:
        return count if accelerator.traits().has_collectives or devices is not None or (nprocs or 1) == 1 else 0
    if not _assigns_gpus(place):
        return count
    return max(count, len(devices)) if isinstance(devices, (list, tuple)) else count and max(count, nprocs or 0)


def _count(gpus: int) -> str:
    return {0: "no GPU is", 1: "only 1 GPU is"}.get(gpus, f"only {gpus} GPUs are") + " visible"


def _gpus(devices: Any, nprocs: int | None, available: int) -> tuple[int, ...] | None:
    if devices is None:
        if nprocs is not None and 0 < available < nprocs:
            shared = [rank % available for rank in range(min(nprocs, 16))]
            raise ValueError(
                f"nprocs={nprocs} needs {nprocs} GPUs, but {_count(available)}. Use nprocs={available}, or "
                f'devices="cpu", or let ranks share a GPU with devices={shared}.'
            )
        return tuple(range(nprocs or available)) if available else None
    if isinstance(devices, (str, bytes)) or not isinstance(devices, Sequence) or not all(map(_is_whole, devices)):
        raise TypeError(
            f'devices must be "cpu", "free" or a list of GPU indices, such as [0, 1], not {devices!r}. '
            "Without it, the ranks take the first nprocs GPUs."
        )
    if not devices:
        raise ValueError('devices is empty. List GPU indices, such as [0, 1], or use devices="cpu".')
    for index in devices:
        if not 0 <= index < available:
            choice = f"Use indices from 0 to {available - 1}" if available else 'Use devices="cpu", or leave it out'
            raise ValueError(f"devices has the index {index}, but {_count(available)}. {choice}.")
    if nprocs not in (None, len(devices)):
        raise ValueError(
            f"nprocs={nprocs} does not match the {len(devices)} entries of devices={list(devices)}. "
            "List one GPU per rank, or leave nprocs out."
        )
    return tuple(map(int, devices))


def _backend(backend: Any, gpus: tuple[int, ...] | None, *, remote: bool) -> str:
    """The notebook's own torch may be a CPU build where the cluster's is not."""
    shared = gpus is not None and len(set(gpus)) < len(gpus)
    if backend is None:
        return backends.for_devices(remote=remote) if gpus is not None and not shared else "gloo"
    if not isinstance(backend, str):
        raise TypeError(f'backend must be a name, such as "gloo", not {backend!r}.')
    for name in (part.rpartition(":")[2] for part in backend.lower().split(",")):
        is_known = name in dist.Backend.backend_list and name != "undefined"
        if is_known and backends.needs_own_device(name) and (gpus is None or shared):
            why = "refuses two ranks on one GPU" if shared else "needs GPUs, and these ranks are on the CPU"
            raise ValueError(f'{name.upper()} {why}. Use backend="gloo", or leave it out.')
        if not is_known or not (remote or dist.is_backend_available(name)):
            raise ValueError(f'This torch has no backend {name!r}. Use "gloo", or leave it out.')
    return backend.lower()


def _timeout(timeout: Any) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}.")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"timeout must be above 0 and finite, not {timeout!r}. Leave it out for torch's default.")
    return min(float(seconds), 1e9)


def _env(env: Any) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise TypeError(f'env must be a dict, such as {{"HF_HOME": "/data"}}, not {env!r}.')
    checked = {}
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, (str, int, float, os.PathLike)):
            raise TypeError(f"env must map names to text or numbers, and has {name!r}: {value!r}.")
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if not name or "=" in name or "\0" in name + text:
            raise ValueError(f"env has {name!r}: {value!r}, which cannot be an environment variable.")
        if name in _SET_PER_RANK or name in accelerator.traits().visibility:
            raise ValueError(f"nbddp sets {name} for each rank. Take it out of env, and use nprocs or devices.")
        checked[name] = text
    return checked
