"""Moves a job's supervisor into a process of its own.

    kernel ── the work, its payload and its folder's lock ──> detached process ──> its fork server ──> ranks

All goes in one message, so a kernel that dies has handed over either everything or nothing.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import dataclasses
import os
import signal
import socket
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from nbddp._cluster import fork_server
from nbddp._cluster.base import Request
from nbddp._compat import cell_files, debug_log
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._protocol.channel import MOST_FDS, Channel
from nbddp._run.description import Description
from nbddp._run.errors import WorkerError
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.plan import Plan
from nbddp._supervisor.recording.recorder import Handed
from nbddp._supervisor.runner import Runner, RunRequest
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.watching import registry, updates


class Work(Protocol):
    def run(self, kernel: Channel, fds: Sequence[int], interrupts: Interrupts) -> None: ...


def detach(work: Work, plan: Plan, fds: Sequence[int], waiting: Callable[[], None]) -> Channel:
    """Gives the channel to the new process. That holds the plan's GPUs from now on."""
    registry.folder()  # which raises if nobody could find the run
    options = plan.options
    try:
        server, group, _ = fork_server.open_group(
            Request(options.nprocs, [], options.env, plan.surroundings.env, list(plan.imports), False), waiting
        )
    except fork_server.StartError as error:
        raise WorkerError(str(error)) from None
    channel, theirs = Channel.pair()
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(server.group_closed)
        afterwards.enter_context(contextlib.closing(group))
        afterwards.enter_context(socket.socket(fileno=theirs))  # see `Channel.send`
        group.send(messages.Detach(f"{__name__}:main"), [theirs])
        segment = afterwards.enter_context(updates.dump((work, plan.surroundings, cell_files.export()))[0])
        claims = options.claim.fds
        for start in range(0, len(claims), MOST_FDS):
            channel.send("claims", claims[start : start + MOST_FDS])
        channel.send("work", [segment.fd, *fds])
        options.claim.release()
        group.receive()
    return channel


def main(fd: int, server: tuple[int, int] | None) -> NoReturn:
    interrupts, kernel = Interrupts(in_background=True), Channel.from_fd(fd)
    for number in (signal.SIGINT, signal.SIGTERM):  # as at a shutdown, which leaves some time to stop
        signal.signal(number, lambda *_: interrupts.add())
    signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        if server is not None:
            fork_server.adopt(*server)
        while (received := kernel.receive()) is not None and received[0] != "work":
            pass  # claims on GPUs, which last as long as this process
        if received is not None:
            work, surroundings, cells = updates.load(received[1][0])
            _take_on(surroundings, cells)
            work.run(kernel, received[1][1:], interrupts)
    except BaseException:
        traceback.print_exc()
        log.debug("the detached process failed", exc_info=True)
    finally:
        atexit._run_exitfuncs()
        os._exit(0)


def _take_on(surroundings: messages.Surroundings, cells: dict[str, Any]) -> None:
    os.environ.clear()
    os.environ.update(surroundings.env)
    with contextlib.suppress(OSError):
        os.chdir(surroundings.cwd)
    cell_files.take(cells)
    debug_log.switch("detached run")


def for_another_process(request: RunRequest) -> RunRequest:
    options = request.plan.options
    options = dataclasses.replace(options, cluster=options.cluster._for_another_process())
    return request._replace(plan=request.plan._replace(options=options))


@dataclass
class DetachedJob:
    """A launch that the kernel has prepared, on its way to the process that is to run it."""

    description: Description
    status: Status
    folder: str
    recorded: Handed
    request: RunRequest

    @classmethod
    def of(cls, supervisor: Supervisor, request: RunRequest) -> DetachedJob:
        status = copy.copy(supervisor.status)
        assert status.folder is not None
        path, status.folder = str(status.folder.path), None  # its lock goes as a descriptor
        supervisor.recorder.add_facts(detached=True)
        handed = supervisor.recorder.hand_over()
        return cls(supervisor.job.description, status, path, handed, for_another_process(request))

    def run(self, kernel: Channel, fds: Sequence[int], interrupts: Interrupts) -> None:
        payload, lock = fds
        supervisor = Supervisor(Job(self.description, self.status), interrupts)
        supervisor.recorder.take_over(self.recorded, RunFolder(self.folder).take_lock(lock))
        with contextlib.closing(_DetachedRunner(supervisor, self.request, payload)) as runner:
            runner.service.add_starter(kernel, runner.outcome)
            runner.run()


class _DetachedRunner(Runner):
    def _release(self) -> None:
        super()._release()
        self._plan.options.cluster.close()
        fork_server.end()  # so that whoever hears of the end finds nothing left
