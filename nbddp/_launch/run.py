"""The handle on one job."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from nbddp._launch.metrics import Metrics
from nbddp._protocol import messages

Status = Literal["running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class Lost:
    """Stands for a result that did not reach the notebook."""

    why: str

    def __repr__(self) -> str:
        return f"<lost: {self.why}>"


@dataclass
class RunState:
    """Written by the supervisor; read by `Run` and by the display."""

    title: str
    where: str
    size: int
    seed: int
    shown: Collection[int] = (0,)  # the ranks whose output appears in the cell
    is_cell: bool = False
    status: Status = "running"
    phase: str = "starting"
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    bars: dict[int, messages.Bar] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=Metrics)
    output: dict[int, list[str]] = field(default_factory=dict)
    values: dict[int, Any] = field(default_factory=dict)
    weights: dict[str, dict[str, Any]] | Lost = Lost("the run did not get far enough")
    trained: list[str] = field(default_factory=list)

    @property
    def elapsed(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    def end(self, status: Status) -> None:
        self.status, self.ended = status, time.monotonic()


class Run:
    """One launch: what it returned, trained, logged and printed. `nbddp.last_run()` gives the latest."""

    __module__ = "nbddp"

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def status(self) -> Status:
        """`"running"`, `"finished"`, `"stopped"` or `"failed"`."""
        return self._state.status

    @property
    def seed(self) -> int:
        """The base seed. Pass it as `seed=` to repeat the run."""
        return self._state.seed

    @property
    def value(self) -> Any:
        """What rank 0 returned; None if it did not finish."""
        value = self._state.values.get(0)
        if isinstance(value, Lost):
            raise RuntimeError(f"Rank 0's return value could not be sent: {value.why}")
        return value

    @property
    def rank_values(self) -> list[Any]:
        """What each rank returned. A value that could not be sent is a marker that prints the reason."""
        return [self._state.values.get(rank) for rank in range(self._state.size)]

    @property
    def metrics(self) -> Metrics:
        """What `nbddp.log` recorded: `metrics["loss"]`, `metrics.steps("loss")`, `to_pandas()`, `plot()`."""
        return self._state.metrics

    @property
    def all_weights(self) -> dict[str, dict[str, Any]]:
        """The state dict of each model that changed, by name, on the CPU."""
        if isinstance(self._state.weights, Lost):
            raise RuntimeError(f"This run has no weights: {self._state.weights.why}.")
        for state in self._state.weights.values():
            # A cell's run shares what did not change with the notebook's model, which may be on a GPU.
            state.update({key: value.cpu() for key, value in state.items() if getattr(value, "is_cuda", False)})
        return self._state.weights

    @property
    def weights(self) -> dict[str, Any]:
        """The trained model's state dict, on the CPU, with no `module.` or `_orig_mod.` in its keys.

        It is a snapshot: later changes to the notebook's model do not show in it.
        """
        weights = self.all_weights
        names = self._state.trained or list(weights)
        if not names:
            raise RuntimeError("This run has no weights: no optimizer stepped a model, and none changed.")
        if len(names) > 1:
            raise RuntimeError(
                f"This run trained several models: {', '.join(names)}. Choose one, as in run.all_weights[{names[0]!r}]."
            )
        return weights[names[0]]

    def output(self, rank: int = 0) -> str:
        """All that a rank printed, to stdout and stderr."""
        if rank not in range(self._state.size):
            raise ValueError(f"This run has ranks 0 to {self._state.size - 1}, not {rank!r}.")
        return "".join(self._state.output.get(rank, ()))

    def __repr__(self) -> str:
        state = self._state
        return f"<Run {state.title}: {state.status}, {state.where}, {state.elapsed:.1f} s>"


_last: Run | None = None


def begin(state: RunState) -> Run:
    global _last
    _last = Run(state)
    return _last


def last_run() -> Run | None:
    """The latest `Run`, also if it failed or was not assigned to anything. None before the first."""
    return _last
