"""A rank's reports to the kernel. The training loop only notes bars and metrics; a thread sends them."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._rank import context
from nbddp._transfer.memory.segment import Segment

_INTERVAL = 0.2
_EASE_AFTER = 3.0  # seconds; ranks on the CPU take every core, so each report is time taken from training
_TURN_WAIT = 2.0  # seconds
_DUMP_AFTER = 2.0  # seconds without a heartbeat

_libc = ctypes.CDLL(None)


class Link:
    def __init__(self, channel: Channel, stacks_fd: int, heartbeat: Callable[[], messages.Heartbeat]) -> None:
        os.set_inheritable(stacks_fd, False)
        self.heartbeat = heartbeat
        self.answers: queue.SimpleQueue[messages.Answer] = queue.SimpleQueue()
        self._channel, self._is_connected = channel, True
        self._stacks_fd = stacks_fd
        self._bars: dict[int, messages.Bar] = {}
        self._posted: deque[messages.FromRank] = deque()
        self._flushing = threading.Lock()
        self._asking = threading.Lock()
        self._beating = threading.Lock()
        self._busy = threading.Event()
        self._watching = threading.Event()  # from the start of a job until the reporter has seen its end
        self._armed_at = self._worked_at = -math.inf
        threading.Thread(target=self._report, name="nbddp-reporter", daemon=True).start()

    @property
    def is_open(self) -> bool:
        """False in a child that the rank forked, such as a loader worker, and in a script between two launches."""
        return self._is_connected and not self._channel.ended

    def connect(self, channel: Channel) -> None:
        """For a process that is a rank of one launch after another."""
        self._posted.clear()
        self._channel, self._is_connected = channel, True

    def disconnect(self) -> None:
        self._is_connected = False

    def send(self, message: messages.FromRank, segment: Segment | None = None) -> None:
        """Send a message, after everything that was printed or logged before it."""
        if context.current is not None and isinstance(message, (messages.Returned, messages.Changes)):
            context.current.journal.land(wait=True)  # not after an error, when the GPU may be stuck
        _libc.fflush(None)
        self._send(message, segment)

    def _send(self, message: messages.FromRank, segment: Segment | None = None) -> None:
        with self._flushing:
            self._channel.send(message, [segment.fd] if segment is not None else (), after=self._due())

    def post(self, message: messages.FromRank) -> None:
        """Send a message soon. This takes no lock, so a finalizer or a signal handler may call it."""
        self._posted.append(message)

    def ask(self, message: messages.FromRank, segment: Segment | None = None, *, after_the_job: bool = False) -> Any:
        """Send a message and wait for the kernel's answer. Between jobs nobody listens, and it is None.

        An answer with a file attached is a pair of the value and the file.
        after_the_job: for nbddp's own threads, also while the kernel awaits the job's results. The job may be stuck in
            a question of its own, and then this too is None.
        """
        is_ours = after_the_job and threading.current_thread().name in ("MainThread", "nbddp-peek", "nbddp-salvage")
        if not (self._busy.is_set() or is_ours) or not self.is_open:
            return None
        if not self._asking.acquire(timeout=_TURN_WAIT if threading.current_thread().name == "nbddp-salvage" else -1):
            return None
        try:
            while not self.answers.empty():  # to a question that was interrupted
                self.answers.get()
            self.send(message, segment)
            answer = self.answers.get()
        finally:
            self._asking.release()
        if answer.refusal is not None:
            raise answer.refusal
        return answer.value if answer.fd is None else (answer.value, Segment(answer.fd))

    def still_working(self, *_: object) -> None:
        """After a job there are no heartbeats, and the kernel gives up on ranks that stay silent."""
        if time.monotonic() > self._worked_at + _INTERVAL:
            self._worked_at = time.monotonic()
            self._send(messages.Working())

    def show_bar(self, bar: messages.Bar) -> None:
        self._bars[bar.id] = bar

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        with self._beating:
            self._busy.set()
            self._put_off_the_dump()
        try:
            yield
        finally:
            if self.is_open:  # a forked child would wait for a thread that it does not have
                with self._beating:
                    self._busy.clear()

    def flush(self) -> None:
        with self._flushing:
            if due := self._due():
                self._channel.send(due[-1], after=due[:-1])

    def _due(self) -> list[messages.FromRank]:
        """The messages that wait, once all that was printed before them is in the pipes."""
        posted = [self._posted.popleft() for _ in range(len(self._posted))]
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(ValueError):  # the user's code closed it
                stream.flush()  # type: ignore[union-attr]
        bars = [self._bars.pop(key) for key in list(self._bars)]
        metrics = context.current.journal.take() if context.current is not None else []
        return [messages.Progress(bars, metrics), *posted] if bars or metrics else posted

    def _put_off_the_dump(self) -> None:
        # C code that holds the GIL silences the reporter too. faulthandler's own thread needs no GIL, but it is
        # made anew at each call.
        if (now := time.monotonic()) > self._armed_at + _DUMP_AFTER / 4:
            self._call_off_the_dump()
            faulthandler.dump_traceback_later(_DUMP_AFTER, file=self._stacks_fd)
            self._armed_at = now
            self._watching.set()

    def _call_off_the_dump(self) -> None:
        faulthandler.cancel_dump_traceback_later()  # which waits for one that has begun
        if self._watching.is_set() and time.monotonic() >= self._armed_at + _DUMP_AFTER:
            os.write(self._stacks_fd, messages.GOES_ON.encode())

    def _report(self) -> None:
        while self._watching.wait():
            time.sleep(_INTERVAL / 2)
            since = time.monotonic()
            while self._beat():
                # On the clock's beat. Ranks in step all wait for the slowest, so they should all pause at once.
                on_cpu = context.current is not None and context.current.device.type == "cpu"
                interval = _INTERVAL * (2 if on_cpu and time.monotonic() > since + _EASE_AFTER else 1)
                time.sleep(interval - time.time() % interval)

    def _beat(self) -> bool:
        """False once the job is over."""
        with self._beating:
            if self._busy.is_set():
                self._put_off_the_dump()
                self._send(self.heartbeat())
                return True
            self._call_off_the_dump()  # here, since it takes longer than a cell should wait
            self._armed_at = -math.inf
            self._watching.clear()
            return False
