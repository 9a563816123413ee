"""The executor of a job in a thread, on which those of detached jobs build."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from nbddp._compat import interruptible
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.preparation import PreparedJob
from nbddp._kernel.returns.results import Results
from nbddp._run.job import Control, waiting_for_a_run
from nbddp._run.result import Result
from nbddp._supervisor import peeking
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.runner import Outcome


class Background(Control):
    """A job that a thread looks after. The notebook's objects change only in `wait`, which the user calls."""

    def __init__(self, job: PreparedJob, collector: WriteBack) -> None:
        self._supervisor, self._status = job.supervisor, job.supervisor.status
        self._keyboard = job.supervisor.interrupts  # of the cell that starts it
        self._interrupts = job.supervisor.interrupts = Interrupts(in_background=True, count=self._keyboard.count)
        self._collector: WriteBack | None = collector  # until it has collected
        self._cleanup = job.cleanup.pop_all()
        self._outcome = Outcome()
        self._task = interruptible.Task("nbddp-background")
        self._error: BaseException | None = None
        self._collecting = threading.RLock()

    def start(self, to_the_end: Callable[[], Outcome]) -> None:
        supervisor = self._supervisor
        supervisor.job.control = self
        supervisor.observers.tell(lambda each: each.refresh(at_once=True))  # the output must exist before the cell ends

        def look_after() -> None:
            with contextlib.closing(supervisor.observers):
                try:
                    self._outcome = to_the_end()
                    assert self._collector is not None
                    self._collector.results.free_what_was_sent(self._outcome)
                except BaseException as error:
                    supervisor.crashed(error)
                    raise

        self._task.start(look_after)

    @contextlib.contextmanager
    def _uncollected(self) -> Iterator[WriteBack | None]:
        """Give the collector, unless the job is still going or has been collected."""
        if self._status.state != "running":
            interruptible.wait(self._task.over)
        with self._collecting:
            yield self._collector if self._task.over.is_set() else None

    def _load_early(self, load: Callable[[Results, Outcome], object]) -> None:
        with self._uncollected() as collector:
            if collector is not None:
                load(collector.results, self._outcome)

    def offer_the_debugger(self) -> None:
        self._load_early(Results.offer_the_debugger)

    def load_weights(self) -> None:
        self._load_early(Results.load_weights)

    def load_values(self) -> None:
        self._load_early(Results.load_values)

    def press_stop(self) -> None:
        if self._status.phase == "stopping":
            self._interrupts.add()  # which ignores the second half of a double click
        else:
            self._interrupts.insist(1)  # however often, for as long as the button says Stop

    def peek(self) -> Result | None:
        request = self._supervisor.peek()
        try:
            segment = interruptible.result(request)
        except KeyboardInterrupt:
            request.cancel()
            raise
        if segment is None:
            return None
        with segment:
            return peeking.result_of(segment)

    def wait(self, timeout: float | None) -> None:
        waiting_for_a_run(self._task.over, timeout)
        with self._uncollected() as collector, Interrupts() as interrupts:
            if collector is not None:
                outcome, self._outcome, self._collector = self._outcome, Outcome(), None
                with self._cleanup:
                    self._error = collector.collect(outcome) or self._task.error
                self.is_collected = True
                self._supervisor.observers.close()  # again, since the display's last words were to call this
        interrupts.check()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._interrupts.insist(1)
        try:
            interruptible.wait(self._task.over)
        except KeyboardInterrupt:
            self._interrupts.insist(2)
            raise KeyboardInterrupt("The ranks are killed. The notebook's objects are as they were.") from None
