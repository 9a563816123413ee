"""The handle on one job."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from nbddp._devices import copies
from nbddp._protocol import messages
from nbddp._run import places, tracebacks
from nbddp._run.metrics import Metrics, Record
from nbddp._run.rank_status import RankStatus
from nbddp._storage import checkpoint_files
from nbddp._storage.folder import RunFolder

if TYPE_CHECKING:
    from nbddp._kernel.background import Background
    from nbddp._kernel.returns.post_mortem import PostMortem

Status = Literal["running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class Lost:
    """Stands for a result that did not reach the notebook."""

    why: str

    def __repr__(self) -> str:
        return f"<lost: {self.why}>"


@dataclass(eq=False)
class RunState:
    """Written by the supervisor; read by `Run` and by the display."""

    title: str
    where: str
    size: int
    seed: int
    gpus: Sequence[int] | None
    shown: Collection[int] = (0,)  # the ranks whose output appears in the cell
    is_cell: bool = False
    status: Status = "running"
    phase: str = "starting"  # while it is running: "sending", "starting", "running" or "stopping"
    sent: tuple[int, int] = (0, 0)  # bytes written, of those to write
    hang: str | None = None  # where the ranks are, while they make no progress
    outcome: str = ""  # why it failed, or how it stopped
    in_background: bool = False
    is_collected: bool = False  # by `wait`
    display: Any = None  # its own, while that is live
    shown_in: int | None = None  # the number of the cell that has that
    control: Background | None = None
    folder: RunFolder | None = None
    load_weights: Callable[[], None] | None = None  # of a run that is on disk
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    bars: dict[int, messages.Bar] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=Metrics)
    output: dict[int, list[str]] = field(default_factory=dict)
    values: dict[int, Any] = field(default_factory=dict)
    weights: dict[str, dict[str, Any]] | Lost = Lost("the run did not get far enough")
    trained: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.ranks = [RankStatus() for _ in range(self.size)]

    @property
    def elapsed(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    def add_output(self, rank: int, text: str) -> None:
        self.output.setdefault(rank, []).append(text)

    def add_progress(self, rank: int, bars: list[messages.Bar], records: list[Record]) -> None:
        self.metrics._add(rank, records)
        for bar in bars:
            self.bars[bar.id] = bar
            if bar.closed and not bar.leave:
                del self.bars[bar.id]

    def restart(self) -> None:
        self.phase, self.bars, self.hang = "starting", {}, None
        self.ranks = [RankStatus() for _ in range(self.size)]

    def end(self, status: Status, outcome: str = "") -> None:
        self.ended, self.outcome, self.hang = time.monotonic(), outcome, None
        for view in self.ranks:
            view.state = "ended" if view.is_running else view.state
        self.status = status


class Stacks(dict[int, str]):
    """By rank. It prints as text."""

    def __repr__(self) -> str:
        return "".join(f"rank {rank}: {text}" for rank, text in self.items()).rstrip()


@dataclass(frozen=True)
class Checkpoints:
    """The paths of what `nbddp.save` wrote, each None until there is one."""

    last: Path | None = None
    best: Path | None = None

    @property
    def best_score(self) -> float | None:
        """The score that `best` was saved with."""
        facts = None if self.best is None else checkpoint_files.facts(self.best)
        return None if facts is None else facts["score"]


class Run:
    """One launch: what it returned, trained, logged and printed. `nbddp.last_run()` gives the latest.

    status, seed: how it ended, and the seed that repeats it.
    value, rank_values: what rank 0 returned, and what each rank did.
    weights, all_weights: the trained model's state dict, and those of all models that changed.
    metrics, checkpoints, output(rank): from `nbddp.log`, `nbddp.save` and `print`.
    wait(), stop(), stacks(): for a run in the background.
    """

    __module__ = "nbddp"

    def __init__(self, state: RunState) -> None:
        self._state = state

    def _loaded(self) -> RunState:
        if self._state.control is not None:
            self._state.control.load()
        return self._state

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
        value = self._loaded().values.get(0)
        if isinstance(value, Lost):
            raise RuntimeError(f"Rank 0's return value could not be sent: {value.why}")
        return value

    @property
    def rank_values(self) -> list[Any]:
        """What each rank returned. A value that could not be sent is a marker that prints the reason."""
        return list(map(self._loaded().values.get, range(self._state.size)))

    @property
    def metrics(self) -> Metrics:
        """What `nbddp.log` recorded: `metrics["loss"]`, `metrics.steps("loss")`, `to_pandas()`, `plot()`."""
        return self._state.metrics

    @property
    def all_weights(self) -> dict[str, dict[str, Any]]:
        """The state dict of each model that changed, by name, on the CPU."""
        if self._state.load_weights is not None:
            self._state.load_weights()
        if self._loaded().status == "running" and self._state.ended is None:
            raise RuntimeError("The run is still going. Call run.wait() or run.stop() first.")
        if isinstance(self._state.weights, Lost):
            raise RuntimeError(f"This run has no weights: {self._state.weights.why}.")
        for state in self._state.weights.values():
            # A cell's run shares what did not change with the notebook's model, which may be on a GPU.
            on_device = (key for key, value in state.items() if torch.is_tensor(value) and not value.is_cpu)
            state.update({key: copies.to_cpu(state[key]) for key in on_device})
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

    @property
    def checkpoints(self) -> Checkpoints:
        """`.last` and `.best`, the paths of the checkpoints in the run's folder, and `.best_score`."""
        if (folder := self._state.folder) is None:
            return Checkpoints()
        return Checkpoints(
            *(path if path.exists() else None for path in (folder.checkpoints.last, folder.checkpoints.best))
        )

    def output(self, rank: int = 0) -> str:
        """All that a rank printed, to stdout and stderr."""
        if rank not in range(self._state.size):
            raise ValueError(f"This run has ranks 0 to {self._state.size - 1}, not {rank!r}.")
        return "".join(self._state.output.get(rank, ()))

    def wait(self, timeout: float | None = None) -> Run:
        """Wait for a background run, update the notebook's objects, and return the run. If it failed, raise its error.

        An object that the notebook changed meanwhile is left as it is, with a warning. After `timeout` seconds
        this raises TimeoutError. That, or an interrupt, leaves the run going.
        """
        if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, (int, float))):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
        try:
            if self._state.control is not None:
                self._state.control.wait(timeout)
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise
        return self

    def stop(self) -> Run:
        """Stop a background run between two iterations, then do as `wait` does. An interrupt meanwhile kills it."""
        if self._state.control is not None:
            self._state.control.stop()
        return self.wait()

    def stacks(self) -> dict[int, str]:
        """Where each rank is right now: its Python stack as text, by rank."""
        views, asked = self._state.ranks, time.monotonic()
        while time.monotonic() < asked + 3 and any(
            view.is_running and view.heard <= asked and not view.dump for view in views
        ):
            time.sleep(0.02)  # for each rank's next heartbeat, or the dump of one that holds the GIL
        return Stacks({rank: f"{view.state}\n{places.listing(view.stack)}" for rank, view in enumerate(views)})

    def __repr__(self) -> str:
        state = self._state
        return f"<Run {state.title}: {state.status}, {state.where}, {state.elapsed:.1f} s>"


_last: Run | None = None
_post_mortem: PostMortem | None = None


def begin(state: RunState) -> Run:
    global _last, _post_mortem
    run = Run(state)
    _last, _post_mortem = run, None  # freeing the last ones lets other threads in, which may begin their own
    return run


def note_failure(post_mortem: PostMortem) -> None:
    global _post_mortem
    _post_mortem = post_mortem


def last_failure() -> PostMortem | None:
    """Of a launch, if no other run has begun since."""
    if _post_mortem is None and _last is not None and _last._state.control is not None:
        _last._state.control.offer_the_debugger()
    return _post_mortem


def last_run() -> Run | None:
    """The latest `Run`, also if it failed or was not assigned to anything. None before the first."""
    return _last
