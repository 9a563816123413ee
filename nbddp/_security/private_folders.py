"""Folders that only this user can enter."""

from __future__ import annotations

import os
import stat
from pathlib import Path

RUNTIME_VARIABLE = "NBDDP_RUNTIME_DIR"


def runtime() -> Path:
    """This user's folder on this machine. Not under TMPDIR, which differs between their kernels and terminals.

    Raises PermissionError if another user made it first, or can enter it.
    """
    path = Path(os.environ.get(RUNTIME_VARIABLE) or f"/tmp/nbddp-{os.getuid()}").absolute()
    if not make(path):
        raise PermissionError(
            f"{path} must be a folder that only you can enter. Set {RUNTIME_VARIABLE} to one that is."
        )
    return path


def make(path: Path) -> bool:
    """Make the folder if it is missing, and say whether it is private."""
    if not os.path.lexists(path):
        path.mkdir(0o700, parents=True, exist_ok=True)
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
