"""A launch that a thread supervises. The notebook's objects change only in `wait`, which the user calls."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from typing import TYPE_CHECKING

from nbddp._run.run import RunState
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.supervisor import Watcher

if TYPE_CHECKING:
    from nbddp._kernel.launch import Launch


_GOES_ON = "The run goes on in the background. run.wait() waits again, and run.stop() stops it between two iterations."


class Background:
    def __init__(self, job: Launch, state: RunState, watcher: Watcher, interrupts: Interrupts) -> None:
        self._job: Launch | None = job
        self._state = state
        self._watcher = watcher
        self._interrupts = interrupts
        self._over = threading.Event()
        self._error: BaseException | None = None
        self._concluding = threading.RLock()

    def start(self) -> None:
        self._state.control = self
        self._watcher.refresh()  # the output area must exist before the cell ends
        # The copy of the context is what sends the thread's output to this cell.
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._supervise, self._job), name="nbddp-background", daemon=True).start()

    def _supervise(self, job: Launch) -> None:
        try:
            with contextlib.closing(self._watcher):
                job.supervise()
                job.wind_down()
                job.free_what_was_sent()
        finally:
            self._over.set()

    def press_stop(self) -> None:
        """As an interrupt in the foreground."""
        self._interrupts.add()

    def offer_the_debugger(self) -> None:
        if self._state.status == "failed":
            self._over.wait()
            with self._concluding:
                if self._job is not None:
                    self._job.offer_the_debugger()

    def ask_to_stop(self, *, kill: bool = False) -> None:
        self._interrupts.count = max(self._interrupts.count, 1 + kill)

    def load(self) -> None:
        if self._state.status != "running":
            self._over.wait()
            with self._concluding:
                if self._job is not None:
                    self._job.load()

    def wait(self, timeout: float | None) -> None:
        try:
            is_over = self._over.wait(timeout)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(_GOES_ON) from None
        if not is_over:
            raise TimeoutError(f"The run is still going after {timeout} s. Wait again, or call run.stop().")
        with self._concluding, Interrupts() as interrupts:
            if (job := self._job) is not None:
                self._job = None
                with contextlib.closing(job):
                    self._error = job.conclude()
                self._state.is_collected = True
                self._watcher.close()  # again, since its last words were to call this
        interrupts.check()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._over.wait()
        except KeyboardInterrupt:
            self.ask_to_stop(kill=True)
            raise KeyboardInterrupt("The ranks are killed. The notebook's objects are as they were.") from None
