"""Stops the job between two iterations, and the same two on every rank.

A rank's count is its optimizer steps, then the batches drawn since that are not for training. Asked to
hold, each rank tells the kernel the first count at which it can still stop, and waits at the next place
between iterations. The kernel answers with the highest. So the loop itself needs no collective.
"""

from __future__ import annotations

import threading

from nbddp._protocol import messages


class Stopper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._released = threading.Event()
        self.reset()

    def reset(self) -> None:
        self._released.clear()
        self.has_optimizer = False
        self.begun = False
        self.asked = False
        self.reached = False
        self._steps = self._other_batches = 0
        self._in_iteration = False
        self._target = (0, 0)

    def hold(self) -> messages.Position:
        """From another thread, as is `stop_at`."""
        with self._lock:
            self.asked = True
            count = (self._steps + 1, 0) if self._in_iteration else (self._steps, self._other_batches)
            return messages.Position(count, self.begun, self.has_optimizer or count > (0, 0))

    def stop_at(self, count: tuple[int, int]) -> None:
        self._target = count
        self._released.set()

    def before_batch(self, *, grad_enabled: bool) -> None:
        """A batch was fetched. So an epoch's last lines, such as its scheduler's step, have run."""
        for_training = grad_enabled and self.has_optimizer
        with self._lock:
            if not self.asked:
                return self._count_batch(for_training)
        self._stop_if_due(any_batch=for_training)
        self._count_batch(for_training)

    def before_step(self, *, leads: bool) -> None:
        """`leads` says that this optimizer is the first to step in an iteration."""
        with self._lock:
            if not self.asked or not leads:
                return self._count_step()
        self._stop_if_due(any_batch=True)
        self._count_step()

    def _count_batch(self, for_training: bool) -> None:
        self._in_iteration |= for_training
        self._other_batches += not for_training

    def _count_step(self) -> None:
        self.has_optimizer, self._in_iteration = True, False
        self._steps, self._other_batches = self._steps + 1, 0

    def _stop_if_due(self, *, any_batch: bool) -> None:
        self._released.wait()
        if (self._steps, self._target[1] if any_batch else self._other_batches) >= self._target:
            self.reached = True
            raise KeyboardInterrupt
