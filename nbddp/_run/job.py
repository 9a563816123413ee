"""One job, as a `Run` and a display read it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbddp._run.description import Description
from nbddp._run.result import Result
from nbddp._run.status import Status


class Control:
    """How a `Run` acts on its job. This one is for a job in the foreground, which leaves nothing to do."""

    is_collected = False  # by `wait`

    def load_values(self) -> None:
        """Into the result, if they can be had by now."""

    def load_weights(self) -> None:
        """The same."""

    def wait(self, timeout: float | None) -> None:
        """As `Run.wait`."""

    def stop(self) -> None:
        """Returns once the job is over."""

    def peek(self) -> Result | None:
        """The weights of a job that is running, as they are between two steps. None if it is over."""

    def press_stop(self) -> None:
        """Returns at once. As with an interrupt, the second kills."""

    def offer_the_debugger(self) -> None:
        """If the job has failed."""


@dataclass(eq=False)
class Job:
    description: Description
    status: Status
    result: Result = field(default_factory=Result)
    control: Control = field(default_factory=Control)
    post_mortem: Any = None  # what `%ddp debug` opens, while this is the last run
    display: Any = None  # the notebook's, while that is live
    shown_in: int | None = None  # the number of the cell that has it

    @property
    def outcome(self) -> str:
        return f"{self.status.outcome} {self.result.addendum}".strip() if self.status.outcome else ""


def waiting_for_a_run(is_over_within: Callable[[float | None], bool], timeout: float | None) -> None:
    try:
        is_over = is_over_within(timeout)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            "The run goes on in the background. run.wait() waits again, and run.stop() stops it between two iterations."
        ) from None
    if not is_over:
        raise TimeoutError(f"The run is still going after {timeout} s. Wait again, or call run.stop().")
