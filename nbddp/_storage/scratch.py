"""Folders for weights that are too large for memory, and that belong to no run's folder.

They lie beside the notebook, since /tmp is often small or in memory. Each lasts until nothing refers to it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from nbddp._storage import locks

_PREFIX = ".nbddp-weights-"

_live: weakref.WeakValueDictionary[str, Scratch] = weakref.WeakValueDictionary()


class Scratch:
    def __init__(self, parent: str) -> None:
        parent = parent if os.access(parent, os.W_OK) else tempfile.gettempdir()
        _remove_orphans(Path(parent))
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        lock = locks.take(Path(self.path, "new"))
        os.rename(Path(self.path, "new"), Path(self.path, locks.NAME))  # so that nobody finds it free
        weakref.finalize(self, _remove, self.path, lock, os.getpid())
        _live[self.path] = self


def at(path: str) -> Scratch | None:
    """The one at this path, if this process made it."""
    return _live.get(path)


def _remove(path: str, lock: int | None, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
    if lock is not None:
        os.close(lock)


def _remove_orphans(parent: Path) -> None:
    """Those of kernels that were killed. One is an orphan only where locks are seen to work."""
    for lock in parent.glob(f"{_PREFIX}*/{locks.NAME}"):
        with contextlib.suppress(OSError):
            if lock.stat().st_uid == os.getuid() and (fd := locks.take(lock)) is not None:
                if locks.is_held(lock):
                    shutil.rmtree(lock.parent, ignore_errors=True)
                os.close(fd)
