"""A watcher's side: it keeps a job in this process up with one that is supervised in another."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from concurrent.futures import Future
from typing import Any

from nbddp._compat import cell_files, interruptible
from nbddp._compat.debug_log import log
from nbddp._protocol.channel import Channel
from nbddp._run.result import Result
from nbddp._run.status import Status
from nbddp._supervisor import peeking
from nbddp._supervisor.watching import updates
from nbddp._transfer.memory.segment import Segment

_EVERY = 0.15  # seconds between two updates
_SILENT_AFTER = 5.0  # seconds without an answer


class Follower:
    """One thread pulls. Any may stop or peek."""

    def __init__(self, status: Status, channel: Channel) -> None:
        self.is_foreign = False  # the run's nbddp is of another version
        self._status, self._channel = status, channel
        self._segments: list[Segment] = []
        self._peeks: deque[Future[Segment | None]] = deque()
        self._due: float | None = 0.0  # None while an update is asked for
        self._asked_at = 0.0

    @property
    def is_open(self) -> bool:
        return not self._channel.ended

    def pull(self, timeout: float, *, eagerly: bool = False) -> list[updates.Update]:
        """Those that have come, and are applied. A run's last one has another state than "running"."""
        if self._due is not None and (eagerly or time.monotonic() >= self._due):
            self._due, self._asked_at = None, time.monotonic()
            self._say(updates.NEXT)
        self._channel.wait(timeout if self._due is None else max(0.0, min(timeout, self._due - time.monotonic())))
        found = []
        for message, fds in self._channel.drain():
            if message[0] == updates.SEGMENTS:
                self._segments += map(Segment, fds)
            elif message[0] == updates.PEEKED and message[1]:
                self._peeks.popleft().set_exception(RuntimeError(message[1]))
            elif message[0] == updates.PEEKED:
                self._peeks.popleft().set_result(Segment(fds[0]) if fds else None)
            elif (update := self._take(message[1], fds[0])) is not None:
                found.append(update)
        if not self.is_open:
            self.hang_up()
        elif self._due is None and (silence := time.monotonic() - self._asked_at) > _SILENT_AFTER:
            self._status.set_hang(
                f"No news from the run for {silence:.0f} s. It may be writing a checkpoint, be waiting for input in "
                "its notebook, or be suspended."
            )
        return found

    def _take(self, version: int, fd: int) -> updates.Update | None:
        try:
            if version != updates.VERSION:
                os.close(fd)
                raise ValueError(f"its updates have version {version}")
            update: updates.Update = updates.load(fd, self._segments)
        except Exception as error:
            log.debug("cannot follow the run: %s", error)
            self.is_foreign = True
            self._channel.close()
            return None
        updates.apply(update, self._status)
        cell_files.take(update.cells)
        self._due = time.monotonic() + _EVERY
        return update

    def conclude(self, last: updates.Update) -> None:
        """Once the caller is ready for other threads to see that the run is over."""
        self._status.state = last.state

    def _say(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # the run has just ended
            self._channel.send(message)

    def stop(self, count: int) -> None:
        self._say(updates.STOP, count)

    def press_stop(self) -> None:
        self._say(updates.PRESS)

    def peek(self) -> Result | None:
        """None once the run is over."""
        self._peeks.append(answer := Future[Segment | None]())
        self._say(updates.PEEK)
        if not self.is_open or (segment := interruptible.result(answer)) is None:
            return None
        with segment:
            return peeking.result_of(segment)

    def hang_up(self) -> None:
        self._channel.close()
        while self._peeks:
            self._peeks.popleft().set_result(None)

    def close(self) -> None:
        """The outcome's segments are closed too."""
        self.hang_up()
        while self._segments:
            self._segments.pop().close()
