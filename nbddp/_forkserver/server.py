"""The fork server imports torch once, so that a rank costs a fork and not an import.

    kernel ── channel ──────────> fork server    one per kernel, in a session of its own
       ├───── a group's channel ──> │            one per launch: start ranks, hear how they ended
       │                            ├─ fork ─> rank 0 ─> loader workers    a process group each
       │                            ├─ fork ─> rank 1
       │                            └─ fork ─> spares: the next launch's ranks, forked while nothing runs
       └───── a channel and two pipes per rank ──> ranks

Forking is safe only while this process has no thread, has run no tensor operation and has not started
the CUDA driver. So it never unpickles a job, and it ends at once if a library that it preloads does any of these.

Nothing outlives its parent: the fork server ends a group when the group's channel closes, and ends itself when
the kernel's does. The kernel's interrupt goes to its own process group, and reaches none of these.
The one exception is a detached run (see `daemon.py`), which is the kernel to a copy of this server.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import secrets
import selectors
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from nbddp._compat import debug_log
from nbddp._compat.debug_log import log
from nbddp._forkserver import daemon, forking, preload
from nbddp._forkserver.spares import Spares
from nbddp._protocol import messages, sigterm
from nbddp._protocol.channel import Channel

_IMPORT_LIMIT = 180.0  # seconds, after which a preload is taken to hang
_QUIET = 0.1  # seconds without a message before spares are forked, so that they take no time from a launch


@dataclass
class _Group:
    channel: Channel
    scratch: str
    ranks: dict[int, int] = field(default_factory=dict)  # by process id


def main(fd: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's threads block SIGINT, and the ranks would inherit that
    debug_log.switch("fork server")
    _Server(Channel.from_fd(fd), preload.Imports()).serve()


class _Server:
    def __init__(self, kernel: Channel, imports: preload.Imports) -> None:
        self._kernel = kernel
        self._groups: dict[Channel, _Group] = {}
        self._imports = imports
        self._spares = Spares()
        self._forks_meanwhile = False
        self._selector = selectors.PollSelector()  # epoll would be shared with the forked ranks
        self._wakeup, self._waker = socket.socketpair()

    def serve(self) -> NoReturn:
        with self._watching_the_kernel():
            self._imports.warm_up()
        log.debug("warm")
        self._kernel.send(messages.Importing(None))
        daemon.adopt_orphans(True)
        os.register_at_fork(after_in_child=self._close_wakeup)
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, sigterm.ignore if sigterm.is_outlasted() else lambda *_: self._exit())
        for source in (self._kernel, self._wakeup):
            self._selector.register(source, selectors.EVENT_READ)
        while True:
            refills = self._spares.are_short and (self._forks_meanwhile or not self._groups)
            ready = self._selector.select(_QUIET if refills else None)
            while refills and not ready and self._spares.are_short:
                self._spares.add()
            # A group that has ended must be gone before the next is opened, or that one's imports would have to wait.
            for key, _ in sorted(ready, key=lambda each: each[0].fileobj is self._kernel):
                if key.fileobj is self._wakeup:
                    self._wakeup.recv(4096)
                    self._reap()
                elif key.fileobj is self._kernel:
                    self._hear_kernel()
                else:
                    self._hear_group(key.data)
            self._preload()

    def _preload(self) -> None:
        """Only while no rank lives: the fork server cannot watch them meanwhile, and may have to end."""
        if self._imports.wanted and not self._groups:
            self._spares.dismiss()
            with self._watching_the_kernel(_IMPORT_LIMIT):
                if not self._imports.load_wanted(lambda library: self._kernel.send(messages.Importing(library))):
                    self._exit()

    def _close_wakeup(self) -> None:
        signal.set_wakeup_fd(-1)
        self._wakeup.close()
        self._waker.close()

    def _hear_kernel(self) -> None:
        for message, fds in self._kernel.drain():
            if isinstance(message, messages.OpenGroup):
                self._open(Channel.from_fd(fds[0]), message)
            elif isinstance(message, messages.Preload):
                self._imports.want(message.modules)
            elif isinstance(message, messages.KeepSpares):
                self._spares.wanted, self._forks_meanwhile = message.count, message.meanwhile
        if self._kernel.ended:
            self._exit()

    def _open(self, channel: Channel, order: messages.OpenGroup) -> None:
        if not self._imports.follow(order.env):
            channel.send(messages.ServerStale())
            channel.close()
            return
        self._imports.want(order.modules)
        self._preload()
        # Named before it is made, so that the kernel can remove it at whatever moment this process is killed.
        scratch = os.path.join(tempfile.gettempdir(), f"nbddp-{secrets.token_urlsafe(6)}")
        channel.send(messages.GroupOpened(scratch))
        os.mkdir(scratch, 0o700)
        group = self._groups[channel] = _Group(channel, scratch)
        self._selector.register(channel, selectors.EVENT_READ, group)

    def _hear_group(self, group: _Group) -> None:
        received = group.channel.drain()
        waiting = [fd for _, fds in received for fd in fds]
        for message, fds in received:
            del waiting[: len(fds)]
            if isinstance(message, messages.Detach):
                with contextlib.suppress(OSError):  # the kernel sees the channel close
                    daemon.start(message.entry, fds[0], lambda fd: _Server(Channel.from_fd(fd), self._imports).serve())
                os.close(fds[0])
                group.channel.send(messages.Detached())
                continue
            # A rank that kept a later rank's channel open would hide that rank's death.
            try:
                pid = self._spares.employ(fds, group.scratch) or forking.start_rank(fds, waiting, group.scratch)
            except OSError as error:
                group.channel.send(messages.RankExited(message.rank, None, f"it could not be started: {error}"))
            else:
                log.debug("rank %d is process %d", message.rank, pid)
                group.ranks[pid] = message.rank
                group.channel.send(messages.RankStarted(message.rank, pid))
            for fd in fds:
                os.close(fd)
        if group.channel.ended:
            self._selector.unregister(group.channel)
            self._end(self._groups.pop(group.channel))

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self._spares.child_ended(pid)
            for group in self._groups.values():
                if pid in group.ranks:
                    log.debug("process %d has ended with %d", pid, os.waitstatus_to_exitcode(status))
                    _kill_group(pid)
                    group.channel.send(messages.RankExited(group.ranks.pop(pid), os.waitstatus_to_exitcode(status)))

    def _end(self, group: _Group) -> None:
        for pid in group.ranks:
            _kill_group(pid)
        group.channel.close()
        shutil.rmtree(group.scratch, ignore_errors=True)

    def _exit(self) -> NoReturn:
        log.debug("ending")
        for group in self._groups.values():
            self._end(group)
        self._spares.dismiss()
        atexit._run_exitfuncs()  # an import may have made a temporary folder, as that of older torch does
        os._exit(0)

    @contextlib.contextmanager
    def _watching_the_kernel(self, limit: float = math.inf) -> Iterator[None]:
        """Imports take seconds, during which the kernel may go. A thread is out of the question."""
        deadline = time.monotonic() + limit

        def check(*_: object) -> None:
            if self._kernel.hung_up() or time.monotonic() > deadline:
                self._exit()

        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
