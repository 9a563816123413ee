"""The command line."""

from __future__ import annotations

import argparse
import shlex
import sys
import time
import traceback
from pathlib import Path

from nbddp._doctor import report
from nbddp._kernel.folders import running
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._kernel.folders.stored import list_runs, load_run
from nbddp._notebook.views import render, sweep_board
from nbddp._run.run import Run
from nbddp._run.run_table import short_path
from nbddp._run.runs import Runs
from nbddp._storage.folder import SweepFolder

_EVERY = 2.0  # seconds between two lines of progress
_LOOK_EVERY = 0.2
_LAST_LINES = 20


def main() -> int:
    if "doctor" in sys.argv and sys.argv[1] not in ("runs", "watch", "stop"):  # its options may stand before it
        return report.main()
    parser = argparse.ArgumentParser(prog="python -m nbddp", description="Check this machine, or look after runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check this machine or a cluster, with a real launch")
    listing = commands.add_parser(
        "runs", help="list the runs under a folder; by default nbddp-runs/ and all detached ones"
    )
    listing.add_argument("folder", nargs="?", metavar="FOLDER")
    for name, text in (("watch", "follow a run or a sweep to its end"), ("stop", "stop one between two iterations")):
        about = "its folder, or the id of a live run that has none; leave it out to find your live runs"
        commands.add_parser(name, help=text).add_argument("folder", nargs="?", metavar="RUN", help=about)
    arguments = parser.parse_args()
    try:
        if arguments.command == "runs":
            print(list_runs(arguments.folder))
            return 0
        arguments.folder = arguments.folder or _the_live_run(arguments.command)
        is_sweep = SweepFolder(arguments.folder).info_file.exists()
        target = list_runs(arguments.folder) if is_sweep else load_run(arguments.folder)
        if arguments.command == "stop":
            _stop(target)
    except (OSError, ValueError) as error:
        parser.exit(2, f"nbddp: {error}\n")
    except KeyboardInterrupt as error:
        parser.exit(130, f"{error}\n")
    return _watch(target, is_quiet=arguments.command == "stop")


def _the_live_run(command: str) -> str:
    """Give its name. If there are several, or one is to be stopped, raise an error that lists them."""
    now = time.time()
    found = {each.name: f"{each.title}, {each.where}, {render.duration(now - each.started)}" for each in running.find()}
    for run in list_runs():  # those on other machines are known only by their folders
        if run.status == "running" and run.run_dir is not None:
            found.setdefault(_name_of_whole(run.run_dir), run._job.description.title)
    if not found:
        raise ValueError("You have no live run on this machine or under nbddp-runs/. Give a run's folder.")
    if len(found) == 1 and command == "watch":
        return next(iter(found))
    lines = (f"  python -m nbddp {command} {shlex.quote(name)}  # {about}" for name, about in found.items())
    raise ValueError("\n".join([f"Say which run to {command}:", *lines]))


def _name_of_whole(folder: Path) -> str:
    """A trial's is its sweep's."""
    return short_path(folder.parent if SweepFolder(folder.parent).info_file.exists() else folder)


def _stop(target: Run | Runs) -> None:
    if isinstance(target, Run):
        target._job.control.stop()
    elif target._sweep is not None:
        target._sweep.stop()


def _watch(target: Run | Runs, *, is_quiet: bool) -> int:
    """The exit status is 1 for a run that failed."""
    printed, due = 0, 0.0
    if isinstance(target, Run):
        output = target.output()
        printed = len(output) - len("".join(output.splitlines(keepends=True)[-_LAST_LINES:]))
    try:
        while True:
            is_over = _is_over(target)
            if isinstance(target, Run) and not is_quiet:
                output = target.output()
                print(output[printed:], end="", flush=True)
                printed = len(output)
            if is_over:
                break
            if time.monotonic() > due:
                due = time.monotonic() + _EVERY
                print(_text(target, is_over=False), file=sys.stderr, flush=True)
            time.sleep(_LOOK_EVERY)
        error = _error_of(target)
    except KeyboardInterrupt:
        print("\nIt goes on. `python -m nbddp stop` stops it.", file=sys.stderr)
        return 130
    print(_text(target, is_over=True), flush=True)
    if error is not None:
        traceback.print_exception(error)
    return int(error is not None)


def _is_over(target: Run | Runs) -> bool:
    """Not by a `wait` that times out, since the run's own error may be a TimeoutError."""
    if isinstance(target, Run):
        return target.status != "running"
    return target._sweep is None or target._sweep.is_over_within(0)


def _error_of(target: Run | Runs) -> Exception | None:
    try:
        target.wait()
    except Exception as error:
        return error
    return None


def _text(target: Run | Runs, *, is_over: bool) -> str:
    if isinstance(target, Run):
        return render.text(target._job) if is_over else render.line(target._job)
    assert isinstance(target._sweep, FolderSweep)
    board = sweep_board.read(target._sweep)
    return sweep_board.text(board) if is_over else sweep_board.line(board)
