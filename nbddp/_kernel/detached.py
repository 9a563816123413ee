"""A detached run, as the kernel that started it has it: a background run whose supervisor is elsewhere."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Sequence

from nbddp._kernel.background import Background
from nbddp._kernel.folders import reading
from nbddp._kernel.returns.results import Results
from nbddp._protocol import messages
from nbddp._run.errors import WorkerError
from nbddp._run.result import Result
from nbddp._run.run_table import short_path
from nbddp._storage import files
from nbddp._supervisor import detaching, trackers
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.launching import Outcome
from nbddp._supervisor.plan import Plan
from nbddp._supervisor.supervisor import TICK, Supervisor
from nbddp._supervisor.watching.follower import Follower


class Detached(Background):
    def __init__(self, supervisor: Supervisor, results: Results, cleanup: contextlib.ExitStack) -> None:
        super().__init__(supervisor, results, cleanup)
        self._supervisor = supervisor
        self._follower: Follower | None = None
        self._ended: Outcome | None = None
        self._stops_sent = 0

    def hand_over(
        self, plan: Plan, call: messages.Call, payload: int, log_to: Sequence[trackers.Target], keys: Interrupts
    ) -> bool:
        """Says whether the ranks have the job. If not, the run is over. `keys` are this cell's interrupts."""
        supervisor, job, folder = self._supervisor, self._supervisor.job, self._status.folder
        assert folder is not None
        supervisor.recorder.add_facts(detached=True)
        try:
            work = detaching.DetachedLaunch(
                job.description,
                detaching.without_folder(self._status),
                str(folder.path),
                supervisor.recorder.hand_over(),
                detaching.for_another_process(plan),
                call,
                log_to,
                for_debugger="IPython" in sys.modules,
            )
            channel = detaching.detach(work, plan, [payload, folder.lock], keys.check)
        except KeyboardInterrupt:
            supervisor.end("stopped", "Stopped before the run was detached.")
            self._ended = Outcome()
            return False
        except Exception as error:
            supervisor.end("failed", f"{type(error).__name__}: {error}")
            self._ended = Outcome(error=error)
            return False
        finally:
            folder.close()
        self._follower = self._cleanup.enter_context(contextlib.closing(Follower(self._status, channel)))
        while self._ended is None and (self._status.phase == "starting" or keys.count):
            self._interrupts.insist(keys.count)
            self._pull(eagerly=True)
        if self._ended is not None and (keys.count or self._ended.error is not None):
            return False
        where = short_path(folder.path)
        supervisor.observers.note(
            f"This run is detached, in {where}. nbddp.load_run({where!r}) opens it from any kernel."
        )
        return True

    def follow(self) -> Outcome:
        while self._ended is None:
            self._pull(eagerly=False)
        return self._ended

    def _pull(self, *, eagerly: bool) -> None:
        follower = self._follower
        assert follower is not None
        if self._interrupts.count > self._stops_sent:
            follower.stop(self._interrupts.count)
            self._stops_sent = self._interrupts.count
        for update in follower.pull(TICK / 2, eagerly=eagerly):
            for method, arguments in update.events:
                self._observers.tell(operator.methodcaller(method, *arguments))
            if update.state != "running":
                self._ended = update.outcome or self._lost()
                follower.conclude(update)
        if self._ended is None and not follower.is_open:
            self._ended = self._lost()
            self._supervisor.end("failed", str(self._ended.error))
        self._observers.refresh()

    def _lost(self) -> Outcome:
        """The run's process has gone without a last word."""
        folder = self._status.folder
        assert folder is not None
        state, why = reading.ending({"status": "running", **files.read_json(folder.info_file), "detached": True})
        if state != "failed" or not why:
            why = f"This kernel lost touch with the run. nbddp.load_run({str(folder.path)!r}) has what it stored."
        return Outcome(why_no_weights="its supervising process was lost", error=WorkerError(why))

    def peek(self) -> Result | None:
        return None if self._follower is None else self._follower.peek()
