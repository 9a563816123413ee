"""The files by which a kernel hands a detached run to another machine. They lie in the run's folder until it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nbddp._storage import files

FOLDER = ".nbddp-job"
WORK, PAYLOAD = f"{FOLDER}/work", f"{FOLDER}/payload"
CODE = f"{FOLDER}/code"  # nbddp itself, which may be upgraded while a batch job is pending
WAITED_FOR = f"{FOLDER}/waited-for"  # the kernel that started the run keeps renewing it
OUTCOME = f"{FOLDER}/outcome"  # for that kernel; its segments are `outcome-0` and so on
ORIGIN = ".nbddp-origin"  # on a host, the path of the copy on the machine that started the run
PROGRESS = ".nbddp-progress"  # what a display shows beside the metrics
LOG = "supervisor.log"
PATIENCE = 180.0  # seconds for which a kernel that has stopped renewing its wait still counts as waiting

_BOOT = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from nbddp._supervisor.elsewhere import main; main(*sys.argv[2:])"
)
_BLOCK = 1 << 24


def command(python: str, code: str | Path, folder: Path) -> list[str]:
    return [python, "-c", _BOOT, str(code), str(folder)]


def own_files(folder: Path) -> Iterator[str]:
    """The relative paths of what a copy of the folder has."""
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(".")]
        for name in names:
            if not name.startswith(".") or name == PROGRESS:
                yield Path(parent, name).relative_to(folder).as_posix()


def copy(fd: int, file: BinaryIO) -> None:
    """All that is behind a descriptor, whatever its position."""
    while block := os.pread(fd, _BLOCK, file.tell()):
        file.write(block)


def store(fd: int, path: Path, mode: int = 0o600) -> None:
    with files.atomically(path, mode=mode) as file:
        copy(fd, file)


def remove_work(folder: Path) -> None:
    """All but an outcome."""
    shutil.rmtree(folder / CODE, ignore_errors=True)
    _remove(folder, [path for path in (folder / FOLDER).glob("*") if not path.match(f"{OUTCOME}*")])


def remove_outcome(folder: Path) -> None:
    _remove(folder, [*folder.glob(f"{OUTCOME}*"), folder / WAITED_FOR])


def remove_old_outcome(folder: Path) -> None:
    """The kernel that it was meant for was killed just before the run ended."""
    with contextlib.suppress(OSError):
        if time.time() > os.stat(folder / OUTCOME).st_mtime + 20 * PATIENCE:
            remove_outcome(folder)


def _remove(folder: Path, paths: list[Path]) -> None:
    with contextlib.suppress(OSError):  # the other side is not done with the folder
        for path in paths:
            path.unlink(missing_ok=True)
        (folder / FOLDER).rmdir()


def open_own(path: Path) -> int:
    """A descriptor for a file that is about to be unpickled. Raises if another user could have written it."""
    fd = os.open(path, os.O_RDONLY)
    if (status := os.fstat(fd)).st_uid != os.getuid() or status.st_mode & 0o022:
        os.close(fd)
        raise PermissionError(f"{path} is not yours alone, so it is not loaded.")
    return fd


def last_words(folder: Path) -> str:
    with contextlib.suppress(OSError), open(folder / LOG, "rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 2000))
        return log.read().decode(errors="replace").strip()
    return ""
