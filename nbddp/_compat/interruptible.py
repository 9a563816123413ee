"""Where an interrupt lands: in any wait for another thread, and in no half-done change."""

from __future__ import annotations

import contextlib
import contextvars
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_LOOK_EVERY = 0.01


class Task:
    """Work in a daemon thread. Its exception is kept for whoever waits, and its output goes to the current cell."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.over = threading.Event()
        self.error: BaseException | None = None

    def start(self, work: Callable[[], object]) -> None:
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._do, work), name=self.name, daemon=True).start()

    def _do(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self.error = error
        finally:
            self.over.set()


def wait(event: threading.Event, timeout: float | None = None) -> bool:
    """It polls, since `Event.wait` sleeps through a signal that comes just before it blocks, or to another thread."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not event.is_set() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(_LOOK_EVERY, left))
    return event.is_set()


def result(future: Future[_T], timeout: float | None = None) -> _T:
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    wait(done, timeout)
    return future.result(0)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Around a change of which a half would be of no use. An interrupt is raised after it.

    Output is such a change: an interrupt in `Thread.is_alive` makes ipykernel take its sending thread for dead.
    """
    handler, missed = signal.getsignal(signal.SIGINT), list[Any]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: missed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in missed[:1]:
            handler(*arguments)
