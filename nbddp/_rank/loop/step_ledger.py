"""Whether a rank's weights will stay sound if its collectives are aborted.

NCCL queues its collectives, and an abort lets what is queued behind them run, with gradients that were never averaged.
So a rank is sound only if each step that it has begun is done on the device, and it begins no other.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import Any

from nbddp._devices import accelerator
from nbddp._rank.loop.interrupter import steps_on_stack

_WAIT = 2.0  # seconds for the job and the device to get through the last step


class StepLedger:
    """For one job on a device. Only `is_sound` and `refuse_steps` are for other threads."""

    def __init__(self) -> None:
        self.has_unseen_steps = False  # so the rank is sound only while its stream has nothing left to do
        self._lock = threading.Lock()
        self._unfinished = 0  # steps, of which one may be inside another; one that raised stays so until the next
        self._last_step: Any = None  # an event on the device
        self._stream: Any = None  # the job's
        self._refuses = False

    def begin_job(self) -> None:
        self._stream = accelerator.stream_of(accelerator.current())

    def begin_step(self) -> bool:
        """Says whether the step may be made."""
        with self._lock:
            if not self._refuses:
                self._unfinished = max(1, steps_on_stack(sys._getframe())) if self._unfinished else 1
            return not self._refuses

    def end_step(self) -> None:
        self._last_step = accelerator.mark(accelerator.current())
        self._unfinished = max(0, self._unfinished - 1)

    def refuse_steps(self, refuses: bool = True) -> None:
        with self._lock:
            self._refuses = refuses

    def is_sound(self, *, waits_for_the_job: bool) -> bool:
        deadline = time.monotonic() + _WAIT
        with contextlib.suppress(RuntimeError):  # a broken device, which has its own report
            accelerator.select_in_thread()
            end_of_stream = accelerator.mark_in(accelerator.current(), self._stream if self.has_unseen_steps else None)
            while self._unfinished or not _have_passed(self._last_step, end_of_stream):
                if time.monotonic() > deadline or (self._unfinished and not waits_for_the_job):
                    return False
                time.sleep(0.005)
            return True
        return False


def _have_passed(*events: Any) -> bool:
    return all(event.query() for event in events if event is not None)
