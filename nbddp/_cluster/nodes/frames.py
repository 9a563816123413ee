"""Frames on a pair of pipes: a length in 16 hex digits, then that many bytes, of which the last is a newline.

srun passes output on only in whole lines. A frame with nothing but the newline is a heartbeat. `keeper.py` and
`bootstrap.py`, which cannot import this, know the same format.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import time
from collections.abc import Callable

_HEADER = 16
_PIPE_SIZE = 1 << 20

Frame = list[bytes]


class Silence(Exception):
    """Nothing has arrived for too long."""


def frame(*parts: bytes) -> Frame:
    return [b"%016x" % (sum(map(len, parts)) + 1), *parts, b"\n"]


def widen(pipe: int) -> None:
    """A larger buffer saves most of the switches between the two processes."""
    with contextlib.suppress(AttributeError, OSError):  # macOS, a socket, or the user's limit
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)


def write(fd: int, parts: Frame) -> None:
    rest = [memoryview(part) for part in parts]
    while rest:
        written = os.writev(fd, rest[:512])
        while rest and written >= len(rest[0]):
            written -= len(rest.pop(0))
        if rest:
            rest[0] = rest[0][written:]


class FrameReader:
    """Raises EOFError when the pipe ends or `is_wanted` says no, and `Silence` after `patience` seconds."""

    def __init__(self, fd: int, is_wanted: Callable[[], bool]) -> None:
        self.patience: float | None = None
        self._fd, self._is_wanted = fd, is_wanted
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)

    def read(self) -> memoryview:
        """The next frame's content, which is empty for a heartbeat."""
        return self._exactly(int(bytes(self._exactly(_HEADER)), 16))[:-1]

    def line(self) -> bytes:
        """For the text that comes before the first frame."""
        line = bytearray()
        while not line.endswith(b"\n"):
            line += self._exactly(1)
        return bytes(line)

    def _exactly(self, count: int) -> memoryview:
        rest = whole = memoryview(bytearray(count))
        while rest:
            self._await_data()
            if not (received := os.readv(self._fd, [rest[: 1 << 30]])):
                raise EOFError
            rest = rest[received:]
        return whole

    def _await_data(self) -> None:
        began = now = time.monotonic()
        # The time is taken before each look, so that a process which was held up never mistakes that for silence.
        while not self._poll.poll(500):
            if not self._is_wanted():
                raise EOFError
            if self.patience is not None and now > began + self.patience:
                raise Silence
            now = time.monotonic()
