"""Locks by which kernels agree who takes a free GPU. The system frees them when their holder dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._security import private_folders

_FOLDER = "/tmp"  # the same for all users, whatever their TMPDIR


class Claim:
    def __init__(self) -> None:
        self.fds: list[int] = []
        self.elsewhere: list[Callable[[], object]] = []  # each releases a part that a node's agent holds
        weakref.finalize(self, _release, self.fds, self.elsewhere).atexit = False
        _all.add(self)

    def __bool__(self) -> bool:
        return bool(self.fds or self.elsewhere)

    def take(self, name: str) -> bool:
        """Says whether nobody else has it."""
        fd = _open(name)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        self.fds.append(fd)
        return True

    def release(self) -> None:
        """A process that was sent the descriptors still holds it."""
        _release(self.fds, self.elsewhere)

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim, ()


def _open(name: str) -> int:
    file_name = f"nbddp-{re.sub(r'[^A-Za-z0-9-]', '_', name)}.lock"
    try:
        return _open_lock(os.path.join(_FOLDER, file_name))
    except OSError:  # another user has put something else there; this user's own runs can still agree
        return _open_lock(os.path.join(private_folders.runtime(), file_name))


def _open_lock(path: str) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(FileExistsError):  # with O_CREAT alone, Linux refuses another user's file in /tmp
        os.fchmod(fd := os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o644), 0o644)
        return fd
    return os.open(path, flags)


@contextlib.contextmanager
def turn() -> Iterator[bool]:
    """Whether it is this process's turn to choose. Two that chose at once could each get half of what they need."""
    own = Claim()
    try:
        yield own.take("choosing")
    finally:
        own.release()


def _release(fds: list[int], elsewhere: list[Callable[[], object]]) -> None:
    while fds:
        os.close(fds.pop())
    while elsewhere:
        elsewhere.pop()()


def _release_in_child() -> None:
    for claim in list(_all):
        claim.elsewhere.clear()
        claim.release()


_all: weakref.WeakSet[Claim] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_in_child)
