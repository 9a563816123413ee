"""Sends on a channel without ever waiting for the receiver, which may be suspended."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence

from nbddp._protocol.channel import Channel, frame_of


class Outgoing:
    """What does not fit into the socket waits here, in order, and a thread passes it on."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._waiting: deque[tuple[bytes, list[int]]] = deque()
        self._thread: threading.Thread | None = None

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        frame = frame_of(message, len(fds))
        with self._lock:
            sent = 0 if self._waiting else self._channel.write_some(frame, fds)
            if sent < len(frame):
                self._waiting.append((frame[sent:], [] if sent else list(map(os.dup, fds))))
                if len(self._waiting) == 1:
                    self._thread = threading.Thread(target=self._pass_on, name="nbddp-outgoing", daemon=True)
                    self._thread.start()

    def _pass_on(self) -> None:
        while True:
            rest, fds = self._waiting[0]
            self._channel.write(rest, fds)
            for fd in fds:
                os.close(fd)
            with self._lock:
                self._waiting.popleft()
                if not self._waiting:
                    return

    def close(self) -> None:
        """Before the channel is closed."""
        if self._thread is not None and self._thread.is_alive():
            with contextlib.suppress(OSError):
                self._channel.stop_writing()
            self._thread.join()
