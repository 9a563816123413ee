"""A launch that a thread looks after. The notebook's objects change only in `wait`, which the user calls."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

from nbddp._compat import interruptible
from nbddp._kernel.returns.results import Results
from nbddp._run.job import Control, Job, waiting_for_a_run
from nbddp._run.result import Result
from nbddp._supervisor import peeking
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.launching import Outcome
from nbddp._supervisor.supervisor import Supervisor


class Background(Control):
    def __init__(self, supervisor: Supervisor, results: Results, cleanup: contextlib.ExitStack) -> None:
        self._observers = supervisor.observers
        self._peek = supervisor.peek
        self._results: Results | None = results  # until they are collected
        self._status = results.job.status
        self._interrupts = supervisor.interrupts
        self._cleanup = cleanup
        self._outcome = Outcome()
        self._over = threading.Event()
        self._error: BaseException | None = None
        self._concluding = threading.RLock()

    def start(self, job: Job, to_the_end: Callable[[], Outcome]) -> None:
        job.control = self
        self._observers.tell(lambda each: each.refresh(at_once=True))  # the output area must exist before the cell ends
        # The copy of the context is what sends the thread's output to this cell.
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._look_after, to_the_end), name="nbddp-background", daemon=True).start()

    def _look_after(self, to_the_end: Callable[[], Outcome]) -> None:
        try:
            with contextlib.closing(self._observers):
                self._outcome = to_the_end()
                if self._results is not None:
                    self._results.free_what_was_sent(self._outcome)
        finally:
            self._over.set()

    @contextlib.contextmanager
    def _if_over(self) -> Iterator[Results | None]:
        """Gives the results that are yet to be collected, unless the run is still going."""
        if self._status.state != "running":
            interruptible.wait(self._over)
        with self._concluding:
            yield self._results if self._over.is_set() else None

    def press_stop(self) -> None:
        self._interrupts.add()

    def peek(self) -> Result | None:
        request = self._peek()
        try:
            segment = interruptible.result(request)
        except KeyboardInterrupt:
            request.cancel()
            raise
        if segment is None:
            return None
        with segment:
            return peeking.result_of(segment)

    def offer_the_debugger(self) -> None:
        with self._if_over() as results:
            if results is not None:
                results.offer_the_debugger(self._outcome)

    def load_weights(self) -> None:
        with self._if_over() as results:
            if results is not None:
                results.load_weights(self._outcome)

    def load_values(self) -> None:
        with self._if_over() as results:
            if results is not None:
                results.load_values(self._outcome)

    def wait(self, timeout: float | None) -> None:
        waiting_for_a_run(self._over, timeout)
        with self._if_over() as results, Interrupts() as interrupts:
            if results is not None:
                outcome, self._outcome, self._results = self._outcome, Outcome(), None
                with self._cleanup:
                    self._error = results.conclude(outcome)
                self.is_collected = True
                self._observers.close()  # again, since the display's last words were to call this
        interrupts.check()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._interrupts.insist(1)
        try:
            interruptible.wait(self._over)
        except KeyboardInterrupt:
            self._interrupts.insist(2)
            raise KeyboardInterrupt("The ranks are killed. The notebook's objects are as they were.") from None
