"""What torch's transports do not offer: to close their connections, to share a core, and to be quiet."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import tempfile
from collections.abc import Iterator

import torch

_GREETS = "2.7" <= torch.__version__ < "2.13"


class Connections:
    """The sockets that process groups opened. Only closing them frees a rank from a gloo collective."""

    def __init__(self) -> None:
        self._sockets: set[tuple[int, int]] = set()  # by descriptor and inode

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around the making of a group, since gloo does not say which sockets are its own."""
        before = _sockets()
        try:
            yield
        finally:
            now = _sockets()
            self._sockets = (self._sockets & now) | (now - before)

    def shut_down(self, *, except_port: int | None) -> None:
        for fd, _ in self._sockets & _sockets():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
                # This fails for gloo's listening socket, whose shutdown would abort the process.
                ends = sock.getpeername(), sock.getsockname()
                if sock.family != socket.AF_UNIX and except_port not in (end[1] for end in ends):
                    sock.shutdown(socket.SHUT_RDWR)


def _sockets() -> set[tuple[int, int]]:
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found.add((int(name), status.st_ino))
    return found


@contextlib.contextmanager
def without_preemption() -> Iterator[None]:
    """Threads that are started in here do not push another off its core when they wake.

    gloo's reader would preempt the very thread whose lock it needs, and then spin until its time slice is over.
    Where the ranks fill the cores, that costs milliseconds a step.
    """
    with contextlib.ExitStack() as afterwards:
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                afterwards.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextlib.contextmanager
def without_greeting() -> Iterator[None]:
    """The gloo of some releases prints a line for each new group, from C++. Whatever else is printed comes after."""
    if not _GREETS:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(1), "wb") as stdout:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
            held.seek(0)
            stdout.write(re.sub(rb"\[Gloo\] Rank \d+ is connected to .*\n", b"", held.read()))
