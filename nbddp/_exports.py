"""`export`, and the two functions that an exported script calls."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

from nbddp._api import with_clear_errors
from nbddp._cluster.torchrun import membership
from nbddp._jobs import under_torchrun
from nbddp._jobs.collectors import Stored
from nbddp._jobs.spec import Invocation, JobSpec, check_auto
from nbddp._kernel import arguments, options
from nbddp._kernel.folders.stored import load_run
from nbddp._notebook.magics import exporting
from nbddp._notebook.views import display as displays
from nbddp._run.interrupted import Interrupted
from nbddp._run.run import Run
from nbddp._run.run_table import short_path
from nbddp._supervisor import trackers
from nbddp._transfer import object_file


@with_clear_errors
def export(
    fn: Callable[..., Any],
    folder: str | os.PathLike[str],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    auto: bool = False,
    independent: bool = False,
    deterministic: bool = False,
    devices: Literal["cpu"] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    env: Mapping[str, Any] | None = None,
    log_to: str | Sequence[str] | None = None,
) -> Path:
    """Write a folder that runs `fn(*args, **kwargs)` with `torchrun train.py`, or with plain `python` as one process.

    `train.py` has the source of all that `fn` reaches in the notebook, and nothing else. Models, optimizers and data
    are stored beside it as they are now, with your own modules and a `requirements.txt`. With the same seed and number
    of ranks it trains to a launch's weights. Nothing runs here, and the folder's path is returned.

    seed: that of the script. Default: the one that a launch would draw now.
    overwrite: replace the files of an earlier export. Other files in the folder stay.
    devices: "cpu" keeps the script off the GPUs.
    env: environment variables that are written into the script, with their values. No others are.
    log_to: "tensorboard", "wandb", or both.

    The other options are those of `notebook_launch`.
    """
    options.check_platform()
    kwargs = {} if kwargs is None else kwargs
    call = Invocation(fn, args, kwargs, arguments.check_call(fn, args, kwargs, launcher="export"))
    given: dict[str, Any] = {
        "auto": auto,
        "independent": independent,
        "deterministic": deterministic,
        "devices": devices,
    }
    given.update(backend=backend, timeout=timeout, env=env, log_to=log_to)
    return exporting.export(call, folder, seed=seed, overwrite=overwrite, **given)


def load_objects(path: str | os.PathLike[str], namespace: dict[str, Any], *, part: int = 0) -> tuple[Any, ...]:
    """Load the objects that `export` has stored, for the script whose `globals()` is `namespace`.

    Their classes and functions are the script's own. As with any pickle, load only a file that you trust.
    """
    return object_file.load(Path(path).resolve(), namespace, part)


@with_clear_errors
def run_script(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    auto: bool = False,
    independent: bool = False,
    deterministic: bool = False,
    devices: Literal["cpu"] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    env: Mapping[str, Any] | None = None,
    log_to: Any = None,
    threads: int | None = None,
) -> Run | None:
    """An exported script's last line: run `fn` on torchrun's ranks, or in this one process, into a run folder.

    It takes `--run-dir`, `--resume`, `--overwrite` and `--seed` from the command line. Rank 0's process gets the `Run`.
    Unless PYTHONHASHSEED and `env` are set already, the process first starts the script again with them: as in a
    launch, all ranks then have their sets in one order.

    threads: of each rank. Default: the cores, divided among the ranks.

    The other options are those of `notebook_launch`.
    """
    options.check_platform()
    kwargs, member, line = (
        {} if kwargs is None else kwargs,
        membership.current() or membership.Member(),
        _command_line(),
    )
    call = Invocation(fn, args, kwargs, arguments.check_call(fn, args, kwargs, launcher="run_script"))
    seed = line.seed if line.seed is not None else None if line.resume else seed
    given = {"backend": backend, "timeout": timeout, "seed": seed, "deterministic": deterministic, "env": env}
    ranks = under_torchrun.resolve(member, None, devices, **given)
    _start_again_with({"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"), **ranks.env})
    if options.check_count("threads", threads) is not None:
        ranks = dataclasses.replace(ranks, env={**ranks.env, "OMP_NUM_THREADS": str(threads)})
        torch.set_num_threads(threads or 1)
    goes_on = membership.restarts() > 0 and line.run_dir is not None  # torchrun has started the script again
    folder = options.check_folder(line.run_dir, goes_on or line.resume, line.overwrite and not goes_on)
    spec = JobSpec(
        arguments.name_of(fn),
        ranks,
        displays.choose(options.check_display(None)),
        call,
        dataclasses.replace(folder, is_needed=True),
        log_to=trackers.check(log_to),
        independent=options.check_flag("independent", independent),
        auto=check_auto(options.check_flag("auto", auto), independent),
    )
    try:
        run = under_torchrun.submit(spec, Stored())
    except Interrupted as stop:
        where = stop.run and short_path(stop.run.run_dir)
        more = f" --run-dir {where} --resume goes on from its last checkpoint." if where else ""
        sys.exit(f"nbddp: {stop}{more}" if member.rank == 0 else 1)
    if member.rank:
        return None
    assert run.run_dir is not None
    print(f"nbddp: nbddp.load_run({short_path(run.run_dir)!r}) opens this run.", file=sys.stderr)
    return load_run(run.run_dir)


def _command_line() -> argparse.Namespace:
    """Other arguments are left for the job's own parser."""
    parser = argparse.ArgumentParser(allow_abbrev=False, description="Run this with torchrun, or as one process.")
    default = os.environ.get("NBDDP_RUN_DIR") or None
    parser.add_argument("--run-dir", metavar="FOLDER", default=default, help="default: a new one under nbddp-runs/")
    parser.add_argument(
        "--resume", nargs="?", const=True, default=False, metavar="PATH", help="go on from a checkpoint"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the run in FOLDER")
    parser.add_argument("--seed", type=int, help="in place of the script's")
    line, others = parser.parse_known_args()
    if others and "argparse" not in Path(sys.argv[0]).read_text(errors="replace"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return line


def _start_again_with(env: dict[str, str]) -> None:
    """Python and many libraries read their variables only as they start. A debugger or a shell would be lost."""
    is_a_script = (
        sys.orig_argv[-len(sys.argv) :] == sys.argv and os.path.isfile(sys.argv[0]) and "IPython" not in sys.orig_argv
    )
    is_watched = sys.gettrace() is not None or sys.getprofile() is not None or "-m" in sys.orig_argv[: -len(sys.argv)]
    if not env.items() <= os.environ.items() and is_a_script and not is_watched:
        sys.stdout.flush()
        sys.stderr.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **env})
