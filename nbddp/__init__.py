"""PyTorch DDP training from inside a Jupyter kernel.

    run = nbddp.notebook_launch(train, nprocs=4)    # the notebook's own model is now trained

See `nbddp.notebook_launch?` and `%%ddp?`, and `prepare`, `loader` and `log` for the code that runs on the ranks.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

if _sys.platform == "win32":
    raise ImportError("nbddp needs Linux or macOS. On Windows, run Jupyter inside WSL: https://aka.ms/wsl")

from nbddp._notebook import shell as _shell

if _typing.TYPE_CHECKING:
    from nbddp._api import notebook_launch, spawn
    from nbddp._cluster.ray.ray_cluster import RayCluster
    from nbddp._cluster.slurm.slurm_cluster import SlurmCluster
    from nbddp._cluster.ssh.ssh_cluster import SSHCluster
    from nbddp._experiments import parallel_map, sweep
    from nbddp._exports import export, load_objects, run_script
    from nbddp._kernel.folders.stored import list_runs, load_run
    from nbddp._run.errors import WorkerError
    from nbddp._run.interrupted import Interrupted
    from nbddp._run.run import Run, last_run
    from nbddp._run.runs import Runs
    from nbddp._training.checkpoints import restore, save
    from nbddp._training.collectives import barrier, broadcast, gather, mean
    from nbddp._training.loading import loader
    from nbddp._training.logging import log, log_image
    from nbddp._training.ranks import device, is_main, local_rank, rank, scale_lr, world_size
    from nbddp._training.setups import rank_setup
    from nbddp._training.store_barrier import main_first
    from nbddp._training.weight_export import save_weights
    from nbddp._training.wrapping import prepare

__version__ = "0.1.0"

__all__ = [
    "Interrupted",
    "RayCluster",
    "Run",
    "Runs",
    "SSHCluster",
    "SlurmCluster",
    "WorkerError",
    "barrier",
    "broadcast",
    "device",
    "export",
    "gather",
    "is_main",
    "last_run",
    "list_runs",
    "load_objects",
    "load_run",
    "loader",
    "local_rank",
    "log",
    "log_image",
    "main_first",
    "mean",
    "notebook_launch",
    "parallel_map",
    "prepare",
    "rank",
    "rank_setup",
    "restore",
    "run_script",
    "save",
    "save_weights",
    "scale_lr",
    "spawn",
    "sweep",
    "world_size",
]

# Names load on first use, so that the import is quick and a rank never loads the kernel's side.
_HOMES = {
    "_api": ("notebook_launch", "spawn"),
    "_cluster.ray.ray_cluster": ("RayCluster",),
    "_cluster.slurm.slurm_cluster": ("SlurmCluster",),
    "_cluster.ssh.ssh_cluster": ("SSHCluster",),
    "_run.errors": ("WorkerError",),
    "_run.interrupted": ("Interrupted",),
    "_run.run": ("Run", "last_run"),
    "_run.runs": ("Runs",),
    "_kernel.folders.stored": ("list_runs", "load_run"),
    "_experiments": ("parallel_map", "sweep"),
    "_exports": ("export", "load_objects", "run_script"),
    "_training.checkpoints": ("restore", "save"),
    "_training.collectives": ("barrier", "broadcast", "gather", "mean"),
    "_training.store_barrier": ("main_first",),
    "_training.loading": ("loader",),
    "_training.logging": ("log", "log_image"),
    "_training.ranks": ("device", "is_main", "local_rank", "rank", "scale_lr", "world_size"),
    "_training.setups": ("rank_setup",),
    "_training.weight_export": ("save_weights",),
    "_training.wrapping": ("prepare",),
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(f"nbddp.{home}"), name)
                return globals()[name]
        hint = ". Did you mean notebook_launch?" if "launch" in name.lower() else ""
        raise AttributeError(f"module 'nbddp' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext nbddp`, which does the same as `import nbddp`."""
    from nbddp._notebook import extension

    extension.load(shell)


if _shell.current() is not None:
    load_ipython_extension(_shell.current())
