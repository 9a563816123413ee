"""Starts one rank: by fork, or by exec where a fork of a process that has loaded torch is unsafe."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from nbddp._protocol.start_method import uses_exec

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from nbddp._forkserver.forking import after_exec; after_exec()"


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """No collection looks at these objects, now or later. That saves time, and in a rank the copying of pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def set_name(name: bytes) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name, 0, 0, 0)


def fork_child() -> int:
    """Fork a child that leads a process group of its own, and that dies with the fork server."""
    server = os.getpid()
    pid = os.fork()
    # Both sides set the group, so that it exists whichever runs first and is then asked to kill it.
    with contextlib.suppress(PermissionError, ProcessLookupError):
        os.setpgid(pid, pid)
    if pid == 0:
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != server:
            os._exit(1)
    return pid


def start_rank(fds: list[int], others: list[int], scratch: str) -> int:
    """`fds` are those of `StartRank`. `others` are the fork server's, which the rank must not keep."""
    return fork_child() or become_rank(fds, others, scratch)


def become_rank(fds: list[int], others: list[int], scratch: str) -> NoReturn:
    try:
        channel, stdout, stderr, stacks, *listener = fds
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for fd in (stdout, stderr, *others):
            os.close(fd)
        if uses_exec():
            for fd in (channel, stacks, *listener):
                os.set_inheritable(fd, True)
            numbers = ",".join(map(str, (channel, stacks, *listener)))
            os.execv(sys.executable, [sys.executable, "-c", _BOOT, numbers, scratch, *sys.path])
        forget_exit_handlers()
        _run([channel, stacks, *listener], scratch)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def forget_exit_handlers() -> None:
    """The fork server's are not the job's."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False


def after_exec() -> NoReturn:
    with importing_for_good():
        # Every rank needs the compiler's front end, to keep nbddp's hooks out of compiled code.
        for name in ("torch._dynamo", "nbddp._rank.main"):
            with contextlib.suppress(ImportError):  # `_run` reports it, if it matters
                importlib.import_module(name)
    _run([int(fd) for fd in sys.argv[1].split(",")], sys.argv[2])


def _run(fds: list[int], scratch: str) -> NoReturn:
    from nbddp._rank.main import main
    from nbddp._rank.patches import patch_sigterm

    patch_sigterm.install()
    main(fds[0], fds[1], fds[2] if len(fds) > 2 else None, scratch)
