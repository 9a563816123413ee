"""What the user asked of a Slurm job, checked, and as sbatch's options."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from nbddp._cluster.base import Request

_NOT_ALLOWED = {
    **dict.fromkeys(("wrap", "array", "wait", "test-only", "parsable", "quiet"), "nbddp must get one job, and its id"),
    **dict.fromkeys(("requeue", "no-requeue"), "a launch's max_restarts says whether it queues again"),
    "ntasks": "the tasks follow from nodes and nprocs",
}
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_CPU_OPTIONS = ("cpus-per-task", "ntasks-per-node")


class Demand(NamedTuple):
    """Of each node."""

    ranks: int
    gpus: int

    @classmethod
    def of(cls, request: Request) -> Demand:
        return cls(request.nprocs * request.side_by_side, len(request.gpus) * request.side_by_side)


@dataclass(frozen=True)
class JobSettings:
    """Clusters with equal ones share an allocation."""

    nodes: int
    options: tuple[tuple[str, str | None], ...]  # sbatch's, each by its long name; a flag has no value
    gpu: str | None
    cpus: int | None
    setup: tuple[str, ...]
    python: str

    def option(self, name: str) -> str | None:
        return dict(self.options).get(name)

    @property
    def names_its_gpus(self) -> bool:
        """Through sbatch's own options, which then take the place of those that follow from nprocs."""
        return any(name in _GPU_OPTIONS for name, _ in self.options) or "gpu" in (self.option("gres") or "")

    def arguments(self, demand: Demand, **defaults: str | None) -> list[str]:
        """The user's own come last, and so win."""
        options: dict[str, str | None] = {"nodes": str(self.nodes), "job-name": "nbddp"}
        options.update({name.replace("_", "-"): value for name, value in defaults.items()})
        if self.cpus is not None:
            options.update({"ntasks-per-node": "1", "cpus-per-task": str(self.cpus)})
        else:
            options["ntasks-per-node"] = str(demand.ranks)
        options.update(self.options)
        if demand.gpus and not self.names_its_gpus:
            gpus = ":".join(filter(None, ["gpu", self.gpu, str(demand.gpus)]))
            options["gres"] = ",".join(filter(None, [gpus, self.option("gres")]))
        return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]

    def script(self, command: Sequence[str]) -> str:
        """For bash: the set-up lines, which can neither read nor write the stream, and then Python with these words."""
        lines = "\n".join(["{ :", *self.setup, "} </dev/null >&2"])
        failure = "trap 'echo \"This set-up line has failed: $BASH_COMMAND\" >&2; exit 1' ERR"
        python = f"~/{shlex.quote(self.python[2:])}" if self.python.startswith("~/") else shlex.quote(self.python)
        return f"{failure}\n{lines}\nexec -- {python} {shlex.join(command)}\n"

    @property
    def shell(self) -> list[str]:
        """A login shell defines `module`."""
        return ["bash", "--login"] if self.setup else ["bash"]


def check_options(given: Mapping[str, Any]) -> tuple[tuple[str, str | None], ...]:
    options = {}
    for keyword, value in given.items():
        name = keyword.replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise TypeError(f"{keyword!r} is no long option of sbatch. Write --mail-type=END as mail_type='END'.")
        if value is None or value is False:
            continue
        if name in _NOT_ALLOWED:
            raise ValueError(f"Leave out {keyword}: {_NOT_ALLOWED[name]}.")
        if isinstance(value, timedelta):
            value = -(-int(value.total_seconds()) // 60)  # Slurm counts in minutes
        if not isinstance(value, (str, int, os.PathLike)) or "\0" in str(value):
            raise TypeError(f"{keyword} must be text, a whole number, or True for a flag, not {value!r}.")
        options[name] = None if value is True else str(value)
    return tuple(sorted(options.items()))


def check_cpus(cpus: object, options: tuple[tuple[str, str | None], ...]) -> int | None:
    if cpus is None:
        return None
    if isinstance(cpus, bool) or not isinstance(cpus, int) or cpus < 1:
        raise ValueError(f"cpus must be a whole number for each node, such as cpus=16, not {cpus!r}.")
    if others := [name for name, _ in options if name in _CPU_OPTIONS]:
        raise ValueError(f"cpus and {others[0].replace('-', '_')} both say how many CPUs to take. Choose one.")
    return cpus


def check_gpu(gpu: object) -> str | None:
    if gpu is not None and (not isinstance(gpu, str) or not re.fullmatch(r"(?!\d+$)[\w.+-]+", gpu)):
        raise TypeError(f'gpu must be a kind of GPU, such as "a100", not {gpu!r}. Their number follows from nprocs.')
    return gpu


def check_setup(setup: Any) -> tuple[str, ...]:
    lines = (setup,) if isinstance(setup, str) else setup
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) for line in lines):
        raise TypeError(f'setup must be lines for bash, such as ["module load cuda"], not {setup!r}.')
    return tuple(lines)
