"""The lock of a run's folder. It needs no torch, so a node's agent can take it too."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
from pathlib import Path

NAME = ".nbddp-lock"


def take(path: Path) -> int | None:
    """A descriptor that holds the lock, or None if another does. On a file system without locks, anybody gets one.

    The lock belongs to the descriptor. `lockf`'s would end when the process closes any, as in copying the folder.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if sys.platform == "linux":
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(fd)
            return None
    return fd


def is_held(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and os.access(path, os.R_OK)
    return False
