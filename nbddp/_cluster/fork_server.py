"""The kernel's handle on its fork server. It imports no torch, so that both can import that at once."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO

from nbddp._cluster import libraries
from nbddp._cluster.base import Request
from nbddp._compat import library_files
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._protocol.start_method import uses_exec

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_SITE_FOLDERS = ("site-packages", "dist-packages")
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from nbddp._forkserver.server import main; main(int(sys.argv[1]))"


class StartError(Exception):
    """The fork server does not start."""


def server_env(given: Mapping[str, str]) -> dict[str, str]:
    env = dict(given)
    env.setdefault("PYTHONHASHSEED", "0")  # sets keep their order from one fork server to the next
    # Without this, importing NumPy starts threads. Each rank raises torch's count after the fork.
    if not any(name in env for name in THREAD_VARIABLES):
        env["OMP_NUM_THREADS"] = "1"
    env["MPLBACKEND"] = "agg"
    return env


def _installed() -> list[tuple[str, int]]:
    """Changes when a package is installed or removed."""
    folders = [path for path in sys.path if str(path).endswith(_SITE_FOLDERS)]
    return [(folder, os.stat(folder).st_mtime_ns) for folder in folders if os.path.isdir(folder)]


def _library_path() -> list[str]:
    """The notebook's folder may hold a `random.py` or a `profile.py`, which torch must not import."""
    own = {os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else "."))}
    paths = [os.path.abspath(path) for path in sys.path]
    others = [path for path in paths if path not in own or path.endswith(_SITE_FOLDERS)]
    return [*others, os.path.dirname(os.path.abspath(library_files.PACKAGE))]


class _Forked:
    """As much of `Popen` as is needed, for a child that was forked."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = ended[1]
        return self._status

    def wait(self, timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _start(env: dict[str, str]) -> ForkServer:
    printed = tempfile.TemporaryFile()  # noqa: SIM115
    channel, theirs = Channel.pair()
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(theirs), *_library_path()],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            pass_fds=[theirs],
            env=env,
            cwd="/",  # it keeps no folder of the user's busy
            start_new_session=True,
        )
    finally:
        os.close(theirs)
    log.debug("started the fork server, process %d", process.pid)
    return ForkServer(process, channel, printed)


class ForkServer:
    def __init__(self, process: subprocess.Popen[bytes] | _Forked, channel: Channel, printed: IO[bytes]) -> None:
        self.installed = _installed()
        self.groups = 0
        self.retired = False
        self.scratch: list[str] = []  # its groups' folders, which it removes itself unless it is killed
        self.channel, self.pid = channel, process.pid
        self._process, self._log = process, printed
        self._asked: set[str] = set()  # to preload
        self._importing: str | None = None
        self._is_warm = False

    def is_usable(self) -> bool:
        self._listen()
        return not self.channel.ended and self._process.poll() is None and self.installed == _installed()

    def _listen(self) -> None:
        for message, _ in self.channel.drain():
            self._importing, self._is_warm = message.library, True

    def is_ready_for(self, modules: Iterable[str]) -> bool:
        if self.retired or not self.is_usable() or not self._is_warm or self._importing is not None:
            return False
        new = (each for each in modules if each not in self._asked and not libraries.is_basic(each))
        return uses_exec() or not libraries.to_preload(new)

    def news_among(self, modules: list[str]) -> list[str]:
        """Those to preload that it was not yet asked for."""
        new = [each for each in modules if each not in self._asked]
        self._asked.update(new)
        return libraries.to_preload(new)

    def last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace").strip()

    def retire(self) -> None:
        """Take no more groups, and end with the last one."""
        self.retired = True
        if not self.groups:
            self.end()

    def group_closed(self) -> None:
        with _lock:
            self.groups -= 1
            if self.retired:
                self.retire()

    def end(self) -> None:
        self._listen()
        if self.installed != _installed():
            libraries.unfit.clear()
        elif self._importing is not None:
            libraries.unfit.add(self._importing)
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2 if self.groups else 0.5)  # time to end its ranks and to tidy up
        self._process.kill()
        self._process.wait()
        self._log.close()
        for folder in self.scratch:
            shutil.rmtree(folder, ignore_errors=True)


_lock = threading.RLock()
_server: ForkServer | None = None
keeps_spares = False  # in IPython, where another launch is likely


def warm(env: dict[str, str] | None = None) -> ForkServer:
    """The fork server, started now if there is none that is fit for use."""
    global _server
    with _lock:
        if _server is not None and not _server.retired and not _server.is_usable():
            _server.retire()
        if _server is None or _server.retired:
            _server = _start(env or server_env(os.environ))
            _server.channel.send(messages.KeepSpares(2 if keeps_spares else 0))
        return _server


def adopt(pid: int, fd: int) -> None:
    """For a detached run, whose fork server is a copy of the kernel's, and prints where this process does."""
    global _server
    _server = ForkServer(_Forked(pid), Channel.from_fd(fd), os.fdopen(os.dup(2), "rb"))


def is_ready_for(modules: Iterable[str]) -> bool:
    """Whether ranks that need these can be forked at once, with nothing to import first."""
    with _lock:
        return _server is not None and _server.is_ready_for(modules)


def preload(modules: list[str]) -> None:
    with _lock:
        if _server is not None and not _server.retired and (new := _server.news_among(modules)):
            _server.channel.send(messages.Preload(new))


def open_group(request: Request, waiting: Callable[[], None]) -> tuple[ForkServer, Channel, str]:
    """A fork server, a new group's channel to it, and the group's folder. `waiting` may raise."""
    env, imports, complaint = server_env({**request.inherited, **request.env}), request.imports, ""
    for _ in range(3):  # one fork server may be stale, and the next killed
        with _lock:
            server = warm(env)
            channel, theirs = Channel.pair()
            server.channel.send(messages.OpenGroup(env, server.news_among(imports)), [theirs])
            spares = request.nprocs * request.side_by_side if keeps_spares else 0
            server.channel.send(messages.KeepSpares(spares, request.side_by_side > 1))
            server.groups += 1
        try:
            with contextlib.closing(socket.socket(fileno=theirs)):  # see `Channel.send`
                while not channel.wait(0.1) and not server.channel.hung_up():
                    waiting()
            reply = channel.receive()
            if reply is not None and isinstance(reply[0], messages.GroupOpened):
                server.scratch = [*filter(os.path.exists, server.scratch), reply[0].scratch]
                return server, channel, reply[0].scratch
            complaint = server.last_words()
            imports = imports if reply is not None else []  # one of them may have ended it
            server.retired = True
        except BaseException:
            channel.close()
            server.group_closed()
            raise
        channel.close()
        server.group_closed()
    raise StartError(f"nbddp's fork server does not start. It printed:\n{complaint or '(nothing)'}")


def end() -> None:
    global _server
    server, _server = _server, None
    if server is not None:
        server.end()


def _forget_in_child() -> None:
    global _server, _lock
    _server, _lock = None, threading.RLock()


atexit.register(end)
os.register_at_fork(after_in_child=_forget_in_child)
