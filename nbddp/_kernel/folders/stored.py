"""`load_run` and `list_runs`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import detached_files
from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._cluster.ssh import mirror
from nbddp._cluster.ssh.ssh_cluster import SSHCluster
from nbddp._kernel.folders import running, socket_run
from nbddp._kernel.folders.folder_run import open_run
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._run.listing import Entry, ListedSweep
from nbddp._run.run import Run
from nbddp._run.runs import Runs
from nbddp._storage import files
from nbddp._storage.folder import PARENT, RunFolder, SweepFolder
from nbddp._supervisor.watching import registry

_DEEPEST = 4  # folders below the one that is listed


def load_run(run_dir: str | os.PathLike[str], *, cluster: RemoteCluster | None = None) -> Run:
    """Open a run's folder as a `Run`, from any kernel or script, while it goes on or afterwards.

    A live run keeps up: its metrics and output grow, showing it gives the live display, and `wait`, `stop` and `stacks`
    work. A detached run and a sweep's trial store their weights and return values. Any other has its last checkpoint's
    weights, and no values.

    run_dir: the folder, or the id of a live run that has none, as its display and `python -m nbddp watch` give it.
    cluster: for a run that was detached to an `SSHCluster`, that cluster. `run_dir` is then its copy on this machine.
    """
    if running.is_an_id(run_dir) and not os.path.exists(run_dir):
        found = running.by_id(str(run_dir))
        if found.job is not None:
            return Run(found.job)
        if found.folder is None:
            return socket_run.open_live(found)
        run_dir = found.folder
    folder = RunFolder(_checked("load_run", run_dir))
    _catch_up(cluster, folder.path)
    if SweepFolder(folder.path).info_file.exists():
        raise IsADirectoryError(f"{folder.path} holds a sweep. nbddp.list_runs({os.fspath(run_dir)!r}) opens it.")
    if (facts := files.read_json(folder.info_file)).get("status") == "running":
        mirror.of(folder.path, facts)  # which raises for a copy that would never keep up
    detached_files.remove_old_outcome(folder.path)
    run = open_run(folder)
    run._status()
    return run


def list_runs(folder: str | os.PathLike[str] | None = None, *, cluster: RemoteCluster | None = None) -> Runs:
    """The runs under a folder: the live ones, then the newest. A sweep's own folder gives that sweep's trials in order.

    By default they are those under `nbddp-runs/`, and all your detached runs that are going on on this machine.
    A sweep's trials are all among them, but share one row of the table, and `wait` and `stop` act on the whole sweep.

    cluster: an `SSHCluster`. The runs that were detached to it are brought up to date, and by default all are listed.
    """
    top = Path(PARENT if folder is None else _checked("list_runs", folder)).expanduser().resolve()
    if folder is not None and not top.is_dir():
        raise FileNotFoundError(f"There is no folder {top}.")
    if SweepFolder(top).info_file.exists():
        _catch_up(cluster, top)
        return Runs._of(FolderSweep.open(top))
    copies = _catch_up(cluster, None, top if folder is None else None)
    paths = dict.fromkeys([*_below(top, _DEEPEST), *(path for each in copies for path in _below(each, 1))])
    if folder is None:
        for each in registry.detached_runs():
            paths.update(dict.fromkeys(_below(Path(each["folder"]), 1)))
    return Runs._listing(_opened(list(paths)))


def _opened(paths: list[Path]) -> list[Entry]:
    """A sweep takes in the runs that are in its folder. What is damaged is left out: `load_run` says why."""
    sweeps: dict[Path, ListedSweep] = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if SweepFolder(path).info_file.exists():
                sweeps[path] = ListedSweep(FolderSweep.open(path))
    found: list[Entry] = list(sweeps.values())
    known = {*sweeps, *(trial.run_dir for sweep in sweeps.values() for trial in sweep.trials())}
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if path not in known:
                (sweeps[path.parent].others if path.parent in sweeps else found).append(open_run(RunFolder(path)))
    return found


def _catch_up(cluster: object, folder: Path | None, parent: Path | None = None) -> list[Path]:
    """Update the copy in `folder`, or else all of the host's runs. Gives all copies if new ones may go in `parent`."""
    if cluster is not None and not isinstance(cluster, RemoteCluster):
        raise TypeError(f"cluster must be the nbddp.SSHCluster that the run was detached to, not {cluster!r}.")
    if not isinstance(cluster, SSHCluster):  # the others write to this machine's own disk
        return []
    try:
        if folder is None:
            return mirror.attach_all(cluster, parent)
        mirror.attach(cluster, folder)
    except StartError as error:
        raise ConnectionError(str(error)) from None
    return []


def _checked(function: str, path: object) -> str | os.PathLike[str]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{function} takes the path of a folder, not {path!r}.")
    return path


def _below(path: Path, depth: int) -> Iterator[Path]:
    """The folders of runs and of sweeps."""
    with contextlib.suppress(OSError):
        if (path / "run.json").exists():
            yield path.resolve()
            return
        if (path / "sweep.json").exists():
            yield path.resolve()
        if depth:
            with os.scandir(path) as entries:
                inner = sorted(each.path for each in entries if each.is_dir() and not each.name.startswith("."))
            for each in inner:
                yield from _below(Path(each), depth - 1)
