"""One job, as a `Run` and a display read it."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field
from typing import Any

from nbddp._compat import interruptible
from nbddp._run.description import Description
from nbddp._run.goal import TrialInfo
from nbddp._run.result import Result
from nbddp._run.status import State, Status
from nbddp._run.summary import Summary, thinned
from nbddp._storage.provenance import Provenance


class Control:
    """How a `Run` acts on its job. This one is for a job in the foreground, which leaves nothing to do."""

    is_collected = False  # by `wait`

    @property
    def is_pruned(self) -> bool:
        return False

    def load_values(self) -> None:
        """Into the result, if they can be had by now."""

    def load_weights(self) -> None:
        """The same."""

    def states(self, job: Job) -> Result:
        """A result with the weights and the other states."""
        self.load_weights()
        return job.result

    def value(self, job: Job, rank: int) -> Any:
        self.load_values()
        return job.result.values.get(rank)

    def status(self, job: Job, *, whole: bool) -> Status:
        """Up to date. Its metrics and output are needed only if `whole`."""
        return job.status

    def provenance(self, job: Job) -> Provenance:
        return job.provenance

    def rest(self) -> None:
        """Let go of what can be read again from the folder."""

    def fetch_checkpoints(self) -> None:
        """Into the folder, if that is a copy of one on another machine."""

    def check_reach(self) -> None:
        """Raise if the job is running where its ranks cannot be seen."""

    def summary(self, job: Job, *, cheaply: bool = False) -> Summary:
        """It runs none of the user's code. `cheaply` leaves out metrics that would take long to read."""
        status = job.status
        last = status.metrics._last_values(exactly=status.state != "running")
        first = None if job.trial is None else job.trial.goal.plotted
        steps = getattr(status.ranks[0].heartbeat, "iterations", 0) if status.ranks else 0
        return Summary(last, steps, job.result.values.get(0), thinned(status.metrics, first))

    def wait(self, timeout: float | None) -> None:
        """As `Run.wait`."""

    def stop(self) -> None:
        """Returns once the job is over."""

    def peek(self) -> Result | None:
        """The weights of a job that is running, as they are between two steps. None if it is over."""

    def press_stop(self) -> None:
        """Ask the job to stop or, if it is stopping already, kill it. Returns at once."""

    def offer_the_debugger(self) -> None:
        """If the job has failed."""


@dataclass(eq=False)
class Job:
    description: Description
    status: Status
    result: Result = field(default_factory=Result)
    control: Control = field(default_factory=Control)
    params: dict[str, Any] = field(default_factory=dict)  # of a sweep's trial
    trial: TrialInfo | None = None
    provenance: Provenance = field(default_factory=Provenance)
    post_mortem: Any = None  # what `%ddp debug` opens, while this is the last run
    display: Any = None  # the notebook's, while that is live
    shown_in: int | None = None  # the number of the cell that has it

    @property
    def outcome(self) -> str:
        return f"{self.status.outcome} {self.result.addendum}".strip() if self.status.outcome else ""

    @property
    def cause(self) -> str:
        """Why it failed, in one line that begins with the error."""
        line = self.status.outcome.strip().partition("\n")[0]
        if (raised := re.fullmatch(r"rank (\d+) raised (.*)", line)) is None:
            return line or "The cause was not recorded."
        error = raised[2].removesuffix(":")
        return error if self.description.size == 1 else f"{error} (rank {raised[1]})"

    def state_name(self, state: State) -> str:
        """As it is shown. A trial that has stopped was either pruned or interrupted."""
        if state != "stopped" or self.trial is None:
            return state
        return "pruned" if self.control.is_pruned else "interrupted"


def waiting_for_a_run(over: threading.Event, timeout: float | None) -> None:
    try:
        is_over = interruptible.wait(over, timeout)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            "The run goes on in the background. run.wait() waits again, and run.stop() stops it between two iterations."
        ) from None
    if not is_over:
        raise TimeoutError(f"The run is still going after {timeout} s. Wait again, or call run.stop().")
