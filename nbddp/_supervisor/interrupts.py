"""Counts interrupts instead of raising them, so that none lands in the middle of a message or an update."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_DOUBLE_CLICK = 1.0  # seconds within which a second interrupt is the same one


class Interrupts:
    def __init__(self, *, in_background: bool = False, count: int = 0) -> None:
        """A background run gets no signals. Its `stop` raises the count."""
        self.count = count
        self.in_background = in_background
        self._raises = False
        self._first_at = -math.inf
        self._previous: Any = None

    def __enter__(self) -> Interrupts:
        # Only the main thread gets signals, and a handler that is not Python's could not be put back.
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous = signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def add(self) -> None:
        """The first stops the job, and the second kills it."""
        if not self.count:
            self._first_at = time.monotonic()
        if not self.count or time.monotonic() > self._first_at + _DOUBLE_CLICK:
            self.count += 1

    def insist(self, count: int) -> None:
        """As at least that many interrupts."""
        if count and not self.count:
            self._first_at = time.monotonic()
        self.count = max(self.count, count)

    def _note(self, *_: object) -> None:
        self.add()
        if self._raises:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """For a call that blocks."""
        self._raises = True
        try:
            yield
        finally:
            self._raises = False

    def check(self) -> None:
        if self.count:
            raise KeyboardInterrupt
