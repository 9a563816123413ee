"""Starts the process of a detached run, which is nobody's child and has torch loaded already."""

from __future__ import annotations

import ctypes
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from nbddp._forkserver import forking
from nbddp._protocol.start_method import uses_exec

_PR_SET_CHILD_SUBREAPER = 36
_BOOT = "import pkgutil, sys; sys.path[:] = sys.argv[3:]; pkgutil.resolve_name(sys.argv[1])(int(sys.argv[2]), None)"


def adopt_orphans(on: bool) -> None:
    """The children of a killed rank then come to the fork server, and leave no zombies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


def start(entry: str, fd: int, serve: Callable[[int], NoReturn]) -> None:
    """`serve` makes a process the fork server at the end of a channel."""
    adopt_orphans(False)  # or it would stay below the kernel, where Jupyter looks for processes to end
    try:
        if not (between := os.fork()):
            _become(entry, fd, serve)
        os.waitpid(between, 0)
    finally:
        adopt_orphans(True)


def _become(entry: str, fd: int, serve: Callable[[int], NoReturn]) -> NoReturn:
    try:
        os.setsid()
        if os.fork():
            os._exit(0)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if uses_exec():
            os.set_inheritable(fd, True)
            os.execv(sys.executable, [sys.executable, "-c", _BOOT, entry, str(fd), *sys.path])
        forking.forget_exit_handlers()
        ours, theirs = (each.detach() for each in socket.socketpair())
        if not (server := os.fork()):  # first, while this process is still fit to fork
            os.close(ours)
            os.close(fd)
            os.setsid()
            serve(theirs)
        os.close(theirs)
        forking.set_name(b"nbddp-detached")
        pkgutil.resolve_name(entry)(fd, (server, ours))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
