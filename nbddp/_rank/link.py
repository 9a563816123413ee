"""A rank's reports to the kernel. The training loop only notes bars and metrics; a thread sends them."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._rank import context
from nbddp._transfer.segment import Segment

_INTERVAL = 0.1

_libc = ctypes.CDLL(None)


class Link:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._bars: dict[int, messages.Bar] = {}
        self._flushing = threading.Lock()
        self._asking = threading.Lock()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy = threading.Event()
        threading.Thread(target=self._report, name="nbddp-reporter", daemon=True).start()

    def send(self, message: object, segment: Segment | None = None) -> None:
        """Send a message, after everything that was printed or logged before it."""
        if context.current is not None and isinstance(message, (messages.Returned, messages.Changes)):
            context.current.land(wait=True)  # not after an error, when the GPU may be stuck
        self.flush()
        _libc.fflush(None)
        self._channel.send(message, [segment.fd] if segment is not None else ())

    def ask(self, message: object) -> Any:
        """Send a message and wait for the kernel's answer. Between jobs nobody listens, and it is None."""
        if not self._busy.is_set() or self._channel.ended:
            return None
        with self._asking:
            while not self.answers.empty():  # to a question that was interrupted
                self.answers.get()
            self.send(message)
            return self.answers.get()

    def show_bar(self, bar: messages.Bar) -> None:
        self._bars[bar.id] = bar

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        self._busy.set()
        try:
            yield
        finally:
            self._busy.clear()

    def flush(self) -> None:
        with self._flushing:
            for stream in (sys.__stdout__, sys.__stderr__):
                with contextlib.suppress(ValueError):  # the user's code closed it
                    stream.flush()  # type: ignore[union-attr]
            bars = [self._bars.pop(key) for key in list(self._bars)]
            logged = context.current.logged if context.current is not None else deque()
            metrics = [logged.popleft() for _ in range(len(logged))]
            if bars or metrics:
                self._channel.send(messages.Progress(bars, metrics))

    def _report(self) -> None:
        while self._busy.wait():
            time.sleep(_INTERVAL)
            self.flush()
