"""What an agent does for a detached run that lives on its host. Paths are below `~/nbddp-runs`."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from nbddp._cluster.nodes import detached_files
from nbddp._storage import files, locks
from nbddp._transfer.memory.segment import Segment

_PARENT = "~/nbddp-runs"
_INFO_FILES = ("run.json", "sweep.json")


class FileInfo(NamedTuple):
    size: int
    modified: int  # nanoseconds
    inode: int


class Listing(NamedTuple):
    folder: str  # as the host names it
    files: dict[str, FileInfo]  # by relative path
    dead: set[str]  # the info files whose folders no process holds
    log: str  # the end of what the run's process has printed


def _path(name: str) -> Path:
    return Path(_PARENT).expanduser() / name


def runs() -> dict[str, str]:
    """The names of the runs and sweeps that were detached to this host, each with the path of its first copy."""
    found = sorted(_path("").glob(f"*/{detached_files.ORIGIN}"))
    return {path.parent.name: os.fsdecode(path.read_bytes()) for path in found}


def listing(name: str) -> Listing:
    top = _path(name)
    infos = (path for info in _INFO_FILES for pattern in (info, f"*/{info}") for path in top.glob(pattern))
    # First, since a run writes its end and then lets go.
    dead = {path.relative_to(top).as_posix() for path in infos if not locks.is_held(path.parent / locks.NAME)}
    found = {}
    for relative in detached_files.own_files(top):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(top / relative)
            found[relative] = FileInfo(status.st_size, status.st_mtime_ns, status.st_ino)
    return Listing(str(top), found, dead, detached_files.last_words(top) if dead else "")


def read(path: str, offset: int | None) -> Segment | bytes | None:
    """All of a file that is only ever replaced, or what one that grows has from `offset` on. None if it is gone."""
    with contextlib.suppress(FileNotFoundError), open(_path(path), "rb") as file:
        if offset is None:
            return Segment(os.dup(file.fileno()))
        file.seek(offset)
        return file.read()
    return None


def write(path: str, modified: int | None, content: Segment) -> None:
    """Only this user can read a file that has no time of its own."""
    target = _path(path)
    for folder in reversed(target.parents):
        folder.mkdir(0o755, exist_ok=True)  # whatever the umask, or a stored value would be refused
    with content:
        detached_files.store(content.fd, target, 0o600 if modified is None else 0o644)
    if modified is not None:
        os.utime(target, ns=(modified, modified))


def remove(paths: list[str]) -> None:
    for path in map(_path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def write_private(path: str, content: bytes) -> None:
    with files.atomically(_path(path), mode=0o600) as file:
        file.write(content)


def start(name: str) -> None:
    """Start the process that supervises a run. It is nobody's child, and has the folder's lock from the first."""
    top = _path(name)
    if (lock := locks.take(top / locks.NAME)) is None:
        raise RuntimeError(f"Another run is using {top}. Stop that one, or choose another run_dir.")
    try:
        with open(top / detached_files.LOG, "ab") as log:
            command = [*detached_files.command(sys.executable, sys.path[0], top), str(lock)]
            quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run(["sh", "-c", '"$@" &', "sh", *command], pass_fds=[lock], start_new_session=True, **quiet)  # type: ignore[call-overload]
    finally:
        os.close(lock)
