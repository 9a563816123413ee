"""A rank's life: set up, run what the kernel sends, end when told to or when the kernel is gone."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import gc
import io
import itertools
import logging
import multiprocessing.process
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from nbddp._compat.debug_log import log
from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel, Received
from nbddp._rank import context, failure, peek, setup, usage
from nbddp._rank.distributed.group import World
from nbddp._rank.distributed.stores import Stores
from nbddp._rank.jobs import frame_locals
from nbddp._rank.jobs.call import CallJob
from nbddp._rank.jobs.cell import Cells
from nbddp._rank.late_variables import LateVariables
from nbddp._rank.link import Link
from nbddp._rank.loop import models
from nbddp._rank.loop.training_loop import Loop
from nbddp._security import signing
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.table.object_table import ObjectTable


def main(channel_fd: int, stacks_fd: int, listener_fd: int | None, scratch: str) -> NoReturn:
    """stdout and stderr are already the kernel's pipes."""
    status = 1
    try:
        for name, fd in (("stdout", 1), ("stderr", 2)):
            stream = open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
        faulthandler.enable(stacks_fd)  # all threads, since one of a library's may be the one that aborts
        os.register_at_fork(after_in_child=lambda: faulthandler.enable(2))  # a child's crash is not the rank's
        # multiprocessing puts sockets in a folder that a killed process would leave behind.
        multiprocessing.process.current_process()._config["tempdir"] = scratch  # type: ignore[attr-defined]
        Rank(Channel.from_fd(channel_fd), stacks_fd, listener_fd, scratch).serve()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # never back into the fork server's code, and past destructors that can hang


class Rank:
    def __init__(self, channel: Channel, stacks_fd: int, listener_fd: int | None, scratch: str) -> None:
        self._channel = channel
        self._listener_fd, self._scratch = listener_fd, scratch
        self._world: World | None = None
        self._link = Link(channel, stacks_fd, self._heartbeat)
        self._table = ObjectTable(in_kernel=False)
        self._loop = Loop(self._link)
        self._inbox: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._is_ready = False
        self._cells: Cells | None = None
        self._job: CallJob | None = None
        self._late: LateVariables | None = None
        self._failure: BaseException | None = None

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="nbddp-control", daemon=True).start()
        pid = os.getpid()
        while True:
            message, fds = self._inbox.get()
            if isinstance(message, messages.Exit):
                with contextlib.suppress(AttributeError):
                    threading._shutdown()  # type: ignore[attr-defined]
                _run_exit_handlers()
                # A launch need not wait for this process to be gone. `%ddp stop` promises that it is.
                return self._link.flush() if self._job is None else self._link.send(messages.Leaving())
            try:
                self._handle(message, fds)
            except BaseException as error:
                if os.getpid() != pid:
                    raise  # a child that the user's code forked, on its way out
                self._failure = error
                failure.report(error, self._table, self._link, fatal=True)

    def _set_up(self, message: messages.Setup) -> None:
        stores = Stores(message, self._listener_fd, self._scratch)
        self._world = setup.set_up(message, stores, self._link, self._loop)
        if message.rank == 0 and message.gpu is not None:
            self._late = LateVariables(self._link)
        self._cells = Cells(message, self._table, self._link, self._loop, self._world)

    def _handle(self, message: messages.Order, fds: list[int]) -> None:
        if isinstance(message, messages.Setup):
            with self._link.reporting():
                signing.use(message.secret)
                self._set_up(message)
            self._is_ready = True
        elif isinstance(message, messages.SendLocals) and self._failure is not None:
            frame_locals.send(self._failure, self._table, self._link)
        elif not self._is_ready or self._world is None:
            return  # the set-up failed, and the kernel has been told
        elif isinstance(message, messages.Call):
            self._job = CallJob(message, self._table, self._link, self._loop, self._world)
            with self._link.reporting():
                self._job.run(Segment(fds[0]))
        elif isinstance(message, messages.Repair) and self._job is not None:
            self._job.repair(message.source)
        elif isinstance(message, messages.JoinShards) and self._job is not None:
            self._job.join_shards(regroup=message.regroup)
        elif self._cells is not None:
            self._cells.handle(message, fds)

    def _listen(self) -> None:
        """Runs in a thread, so that the kernel is heard while the job sits in a collective."""
        while (received := self._channel.receive()) is not None:
            self._hear(received)
        os.killpg(0, signal.SIGKILL)  # the kernel is gone; loader workers go too

    def _hear(self, received: Received) -> None:
        loop = self._loop
        log.debug("told: %s", type(received[0]).__name__)
        match received[0]:
            case messages.Salvage(place):
                threading.Thread(target=self._salvage, args=[place], name="nbddp-salvage", daemon=True).start()
            case messages.Peek(place):
                arguments = self._source(), place
                threading.Thread(target=peek.answer, args=arguments, name="nbddp-peek", daemon=True).start()
            case messages.Abandon():
                threading.Thread(target=self._abandon, name="nbddp-exit", daemon=True).start()
            case messages.Hold():
                self._link.send(loop.stopper.hold())
            case messages.StopAt(count):
                loop.stopper.stop_at(count)
            case messages.Interrupt(unblock):
                loop.interrupter.interrupt()
                if unblock and self._world is not None:
                    self._world.unblock()
            case messages.CheckLastStep():
                loop.prepare_for_an_abort()
            case messages.Inspect():
                self._link.send(self._inspect())
            case messages.Answer():
                self._link.answers.put(dataclasses.replace(received[0], fd=next(iter(received[1]), None)))
            case messages.RunCell():
                loop.reset()
                self._inbox.put(received)
            case _:
                self._inbox.put(received)

    def _inspect(self) -> messages.Inspection:
        with self._loop.gate.outside_captures(timeout=0) as may_ask:  # NCCL's record queries events on the device
            return self._world.inspect() if may_ask and self._world is not None else messages.Inspection(None)

    def _heartbeat(self) -> messages.Heartbeat:
        loop, world, rank = self._loop, self._world, context.current
        # The job runs on meanwhile. It awaits all with these counts only if it is at the same meeting before and after.
        meetings, awaits_all = (0, False) if rank is None else (rank.meetings, rank.awaits_all)
        collectives, sends = ({}, {}) if world is None else (world.collectives(), world.sends())
        waits_in, arrived = (None, 0) if rank is None else (rank.waits_in, rank.meetings)
        if self._late is not None:
            self._late.check()
        starting = world is None or (not loop.stopper.begun and accelerator.current() != accelerator.CPU)
        waits = waits_in, awaits_all and arrived == meetings
        counts = loop.iterations, loop.draws, collectives
        return messages.Heartbeat(
            *counts, usage.now(), *_where_the_job_is(), starting, *waits, loop.timer.take(), arrived, sends, loop.steps
        )

    def _abandon(self) -> None:
        try:
            _flush_files()  # first, since a handler may wait for a rank that is gone
            _run_exit_handlers()
            self._link.send(messages.Leaving())
        finally:
            os._exit(0)

    def _source(self) -> peek.Source:
        return peek.Source(
            self._link,
            self._loop,
            lambda: {} if self._job is None else self._job.sent_models,
            lambda: self._world and self._world.store,
        )

    def _salvage(self, place: tuple[Any, ...] | None) -> None:
        if self._world is None:
            return self._link.send(messages.Salvaged("the job had not started"))
        store = (lambda _: None) if self._job is None else self._job.store_states
        models.salvage(self._table, self._link, lambda: peek.states(self._source(), place, goes_on=False), store)


def _where_the_job_is() -> tuple[list[messages.Place], str | None]:
    """The main thread's stack, and the exception that it is handling."""
    if threading.current_thread() is threading.main_thread():
        return [], None
    ident = threading.main_thread().ident or 0
    frames = itertools.islice(traceback.walk_stack(sys._current_frames()[ident]), 200)
    stack = [messages.Place(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
    handled: Any = sys._current_exceptions().get(ident)
    handled = handled[1] if isinstance(handled, tuple) else handled  # before Python 3.12
    # Not str(): that could be the user's code, in this thread.
    texts = [each[:200] for each in getattr(handled, "args", ()) if isinstance(each, str)]
    return stack[::-1], None if handled is None else ": ".join([type(handled).__name__, *texts[:1]])


def _run_exit_handlers() -> None:
    """What Python does at exit, which is where writers and loggers flush their files."""
    atexit._run_exitfuncs()
    logging.shutdown()
    _flush_files()


def _flush_files() -> None:
    for obj in gc.get_objects():
        if issubclass(type(obj), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(ValueError, OSError):  # closed already
                obj.flush()
