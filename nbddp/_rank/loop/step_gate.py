"""Lets another thread see the weights between two steps, by holding the job before its next step or capture."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbddp._rank.loop.interrupter import is_in_a_step

_PATIENCE = 0.5  # seconds for the job to come to its next iteration
_LOOK_EVERY = 0.005


@dataclass
class _Hold:
    at_any_step: bool = False  # or only at an iteration's first, when no model is a step ahead of another
    reached: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)


class StepGate:
    def __init__(self) -> None:
        self.hold: _Hold | None = None
        self._one_at_a_time = threading.Lock()
        self._changed = threading.Condition()
        self._is_capturing = False
        self._visitors = 0  # other threads that are using the device

    def begin_capture(self) -> None:
        """For the job. Another thread's call to the device would ruin its graph, so this waits for those."""
        with self._changed:
            self._changed.wait_for(lambda: not self._visitors)
            self._is_capturing = True

    def end_capture(self) -> None:
        with self._changed:
            self._is_capturing = False
            self._changed.notify_all()

    @contextlib.contextmanager
    def outside_captures(self, timeout: float | None = None) -> Iterator[bool]:
        """For another thread. No graph is captured during this block, unless it gives False after the timeout."""
        with self._changed:
            is_free = self._changed.wait_for(lambda: not self._is_capturing, timeout)
            self._visitors += 1
        try:
            yield is_free
        finally:
            with self._changed:
                self._visitors -= 1
                self._changed.notify_all()

    def pass_through(self, *, leads: bool) -> None:
        """For the job, before a step."""
        if (hold := self.hold) is not None and (leads or hold.at_any_step):
            hold.reached.set()
            hold.over.wait()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """No optimizer is in the middle of a step during this block, and no graph is being captured."""
        with self._one_at_a_time:
            hold = self.hold = _Hold()
            try:
                if not hold.reached.wait(_PATIENCE):  # it evaluates, say, and need not be waited for
                    hold.at_any_step, job = True, threading.main_thread().ident or 0
                    while is_in_a_step(sys._current_frames().get(job)) and not hold.reached.wait(_LOOK_EVERY):
                        pass
                with self.outside_captures():
                    yield
            finally:
                self.hold = None
                hold.over.set()
