"""Counts interrupts instead of raising them, so that none lands in the middle of a message or an update."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    def __init__(self, *, in_background: bool = False) -> None:
        """A background run gets no signals. Its `stop` raises the count."""
        self.count = 0
        self.in_background = in_background
        self._raises = False
        self._previous: Any = None

    def __enter__(self) -> Interrupts:
        # Only the main thread gets signals, and a handler that is not Python's could not be put back.
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous = signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def _note(self, *_: object) -> None:
        self.count += 1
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
