"""What `import nbddp` sets up in IPython. It imports no torch, so that the fork server warms beside the kernel."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from nbddp._cluster import fork_server
from nbddp._compat import debug_log
from nbddp._kernel.capture import user_modules
from nbddp._notebook.lab import tap


def _after_cell(_: object) -> None:
    if fork_server.keeps_spares and "torch" in sys.modules and "nbddp._notebook.magics.commands" not in sys.modules:
        for name in (
            "nbddp._api",
            "nbddp._notebook.magics.commands",
            "nbddp._training",
        ):  # now, and not in the first launch
            importlib.import_module(name)
    user_modules.look()
    if (manager := sys.modules.get("nbddp._kernel.cells.manager")) is not None:
        manager.cells.tidy()


def _before_cell(info: Any) -> None:
    notes = getattr(getattr(sys, "last_value", None), "__notes__", ())
    if str(info.raw_cell).strip() == "%debug" and any("`%ddp debug`" in str(note) for note in notes):
        print("nbddp: This error was raised on a rank, so %debug has no variables. Use `%ddp debug`.", file=sys.stderr)


def _show_run(run: Any) -> dict[str, str]:
    from nbddp._notebook.views import opened

    return opened.show_run(run)


def _show_runs(runs: Any) -> dict[str, str]:
    from nbddp._notebook.views import opened

    return opened.show_runs(runs)


def ddp(line: str, cell: str | None = None) -> Any:
    """Run a cell on several ranks, with the notebook's variables in and out.

    %%ddp [N] [--devices cpu|free|0,1] [--ranks all|0,2] [--fresh] [--detach] [--keep NAME[,NAME]] [--env NAME=VALUE]
          [--seed S] [--deterministic] [--backend B] [--timeout SECONDS] [--display auto|widget|html|text|none]
          [--run-dir FOLDER] [--resume [PATH]] [--overwrite] [--cluster NAME] [--log-to tensorboard|wandb|NAME]
          [--auto | --independent] [--export FOLDER]

    The cell runs on N ranks: by default those that are up, or else one per GPU. It gets whatever it uses
    from the notebook, and whatever it assigns or changes comes back from rank 0. The ranks and their
    variables stay for the next %%ddp cell.

      --auto     the cell is written for one GPU, and gives one process's results: its models' calls are split
      --ranks    whose output is shown (default: rank 0's)
      --fresh    start new ranks first
      --detach   run the cell on ranks of its own, which outlive the kernel; nbddp.last_run() is its handle
      --export   write the cell and all that it uses as a script for torchrun, in place of running it
      --keep     leave these models and optimizers on the ranks, until the notebook uses them
      --env      an environment variable for the ranks; give it once for each
      --seed     seed the ranks now, each with S + rank
      --run-dir  a folder for this cell and the later ones: metrics, logs and checkpoints
      --cluster  the variable that holds a SlurmCluster, SSHCluster or RayCluster; N is then per node
      --log-to   a tracker for this cell's metrics and images, or the variable that holds one
      --independent  each rank is meant to train a model of its own

    The other options are those of nbddp.notebook_launch. Changing N, --devices, --backend, --timeout,
    --deterministic, --env or --cluster restarts the ranks.

    %ddp status                the ranks, their memory and their variables
    %ddp pull NAME [--rank R]  bring a variable into the notebook, whatever its size, or give a part: a.b[0]
    %ddp push NAME             give all ranks the notebook's value
    %ddp debug [RANK]          open the debugger where the last cell or launch failed
    %ddp stop [--discard]      bring back what only the ranks have, or drop it; end them, and free their GPUs
    """
    from nbddp._notebook.magics import commands
    from nbddp._run import tracebacks

    try:
        if cell is not None:
            return commands.run_cell(line, cell)
        return commands.run_line(line)
    except BaseException as error:
        tracebacks.hide_own_frames(error)
        raise


def _misplaced(_: str) -> None:
    """%%ddp works only on a cell's first line."""
    from IPython.core.error import UsageError

    raise UsageError("%%ddp must be the cell's first line. Move what is above it, comments too, below it.")


def load(shell: Any) -> None:
    if _after_cell in shell.events.callbacks["post_run_cell"] or "NBDDP_RANK_OF" in os.environ:
        return
    shell.register_magic_function(ddp, "line_cell")
    shell.register_magic_function(_misplaced, "line", "%ddp")  # which is how IPython reads %%ddp on a later line
    shell.events.register("post_run_cell", _after_cell)
    shell.events.register("pre_run_cell", _before_cell)
    shell.display_formatter.mimebundle_formatter.for_type_by_name("nbddp", "Run", _show_run)
    shell.display_formatter.mimebundle_formatter.for_type_by_name("nbddp", "Runs", _show_runs)
    tap.start(shell)
    user_modules.watch_imports()
    user_modules.look()
    if os.environ.get("NBDDP_WARM", "1") != "0":
        fork_server.keeps_spares = True
        with contextlib.suppress(OSError):  # the first launch says so
            debug_log.switch("kernel")
        fork_server.warm()
