"""Several runs, side by side."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from nbddp._run import run_table, tracebacks
from nbddp._run.metrics import _optional
from nbddp._run.run import Run, check_timeout

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_MOST_LABELS = 12


class Sweep(Protocol):
    """How `Runs` reads a sweep, and acts on it."""

    @property
    def path(self) -> Path: ...

    def runs(self) -> list[Run]: ...

    def interrupt(self, count: int) -> None: ...

    def is_over_within(self, timeout: float | None) -> bool: ...

    def wait(self, timeout: float | None) -> None: ...

    def stop(self) -> None: ...


class Runs(Sequence[Run]):
    """A sequence of runs that shows as a table: a sweep's trials, `list_runs()`, or any, as in `Runs([a, b])`.

    While a sweep goes on, it has the trials that have begun.

    values: what each returned.
    best(metric, mode=...), to_pandas(), plot(metric): to compare them.
    wait(), stop(): for those in the background.
    run_dir: a sweep's folder.
    """

    __module__ = "nbddp"

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._given = list(runs) if isinstance(runs, Iterable) else [None]
        self._sweep: Sweep | None = None
        self._listed_sweeps: Sequence[Sweep] = ()  # those that were going on when a listing was made
        if not all(isinstance(each, Run) for each in self._given):
            raise TypeError(
                "Runs takes a list of runs, as in nbddp.Runs([a, b]). nbddp.load_run opens a folder as one."
            )

    @classmethod
    def _of(cls, sweep: Sweep) -> Runs:
        runs = cls()
        runs._sweep = sweep
        return runs

    @classmethod
    def _listing(cls, found: list[Any], sweeps: Sequence[Sweep]) -> Runs:
        """Runs from several folders, newest first. The trials of `sweeps` come from those, so that later ones show."""
        runs = cls(_newest_first(_apart_from([run for sweep in sweeps for run in sweep.runs()], found)))
        runs._listed_sweeps = sweeps
        return runs

    def _all(self) -> list[Any]:
        if self._sweep is not None:
            return self._sweep.runs()
        if not self._listed_sweeps:
            return self._given
        trials = [run for sweep in self._listed_sweeps for run in sweep.runs()]
        return _newest_first([*_apart_from(trials, self._given), *trials])  # a resume may since have run some again

    def __len__(self) -> int:
        return len(self._all())

    def __iter__(self) -> Iterator[Run]:
        return iter(self._all())

    @overload
    def __getitem__(self, index: int) -> Run: ...

    @overload
    def __getitem__(self, index: slice) -> Runs: ...

    def __getitem__(self, index: int | slice) -> Run | Runs:
        return Runs(self._all()[index]) if isinstance(index, slice) else self._all()[index]

    @property
    def run_dir(self) -> Path | None:
        """A sweep's folder, or None."""
        return None if self._sweep is None else self._sweep.path

    @property
    def values(self) -> list[Any]:
        """What each run returned; None for one that did not finish."""
        return [run._job.control.value(run._job, 0) for run in self]

    def best(self, metric: str | None = None, *, mode: Literal["min", "max"]) -> Run:
        """The run with the lowest or highest last value of a metric, or else return value. Never a NaN or a failed run.

        Where runs return a dict, `metric` may be one of its keys.
        """
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        scored = [(score, run) for run in self if run.status != "failed" and (score := _score(run, metric)) is not None]
        if scored:
            return (min if mode == "min" else max)(scored, key=lambda each: each[0])[1]
        what = "returned a number" if metric is None else f"has a value of {metric!r}"
        raise ValueError(f"No run {what}, apart from NaNs and failed runs. {self._what_was_logged()}")

    def _what_was_logged(self) -> str:
        names = dict.fromkeys(name for run in self for name in run_table.summary_of(run).last)
        return f"The runs logged: {', '.join(names) or 'nothing'}."

    def to_pandas(self) -> DataFrame:
        """A row per run: its values, `status`, return `value`, each metric's last value, `seconds` and `run_dir`."""
        pandas, rows = _optional("pandas", "to_pandas()"), []
        for run in self:
            row, value = run.params, run._job.control.value(run._job, 0)
            returned = (
                value if isinstance(value, dict) and all(map(run_table.is_scalar, value.values())) else {"value": value}
            )
            own = {"status": run.status, **returned, **_last_values(run)}
            own.update(seconds=run._job.status.elapsed, run_dir=run.run_dir and str(run.run_dir))
            rows.append({**row, **{f"{name}_" if name in row else name: each for name, each in own.items()}})
        return pandas.DataFrame(rows)

    def plot(self, metric: str) -> Figure:
        """Draw each run's curve of one metric, and return the matplotlib figure."""
        pyplot = _optional("matplotlib.pyplot", "plot()")
        everyone = list(self)
        labels = run_table.labels(everyone)
        found = [
            (run, label)
            for run, label in zip(everyone, labels, strict=True)
            if metric in run_table.summary_of(run).last
        ]
        if not found:
            raise KeyError(f"{metric!r} was not logged. {self._what_was_logged()}")
        figure: Figure = pyplot.figure(figsize=(7.5, 4), layout="constrained")
        axes, is_crowded = figure.add_subplot(), len(found) > _MOST_LABELS
        for run, label in found:
            steps, values = run.metrics.steps(metric), run.metrics[metric]
            steps, values = steps[: len(values)], values[: len(steps)]  # a live run may have logged in between
            axes.plot(steps, values, label=label, marker="." if len(steps) < 30 else "", alpha=0.5 if is_crowded else 1)
            run._job.control.rest()
        axes.set_title(metric, parse_math=False)
        axes.set_xlabel("step")
        for text in () if is_crowded else figure.legend(loc="outside right upper", fontsize="small").get_texts():
            text.set_parse_math(False)
        return figure

    def wait(self, timeout: float | None = None) -> Runs:
        """Wait until all have ended, and return them. One that failed does not raise here: its own `wait` does.

        After `timeout` seconds this raises TimeoutError. That, or an interrupt, leaves them going.
        """
        check_timeout(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            if self._sweep is not None:
                self._sweep.wait(timeout)
            for sweep in self._listed_sweeps:
                try:
                    sweep.wait(_left_until(deadline))
                except Exception:
                    if not sweep.is_over_within(0):  # as with a run, its failure is for its own `wait`
                        raise
            for run in self._given:
                _wait_for(run, _left_until(deadline))
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise
        return self

    def stop(self) -> Runs:
        """Stop those that are running between two iterations, start no more, and wait."""
        sweeps = self._listed_sweeps if self._sweep is None else [self._sweep]
        for sweep in sweeps:
            sweep.interrupt(1)  # all before any is waited for, so that none starts another trial
        for sweep in sweeps:
            sweep.stop()
        for run in self._given:
            if run.status == "running":
                run._job.control.stop()
        return self.wait()

    def __repr__(self) -> str:
        return run_table.text(self._all())

    def _repr_html_(self) -> str:
        return run_table.html(self._all())


def _apart_from(trials: Sequence[Any], runs: Sequence[Any]) -> list[Any]:
    """The runs that are in other folders than these trials."""
    folders = {trial._job.status.folder.path for trial in trials}
    return [run for run in runs if run._job.status.folder.path not in folders]


def _newest_first(runs: Iterable[Any]) -> list[Run]:
    return sorted(runs, key=lambda run: -run._job.status.started)


def _left_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


def _wait_for(run: Any, timeout: float | None) -> None:
    try:
        run.wait(timeout)
    except Exception:
        if run.status != "failed":
            raise


def _last_values(run: Run) -> dict[str, float]:
    """Exact, where a summary of what is in memory may count a step twice after a restart."""
    metrics = run._job.status.metrics
    return {name: metrics[name][-1] for name in metrics} or run_table.summary_of(run).last


def _score(run: Run, metric: str | None) -> float | None:
    score: Any = None if metric is None else _last_values(run).get(metric)
    if score is None:
        value = run._job.control.value(run._job, 0)
        score = value if metric is None else value.get(metric) if isinstance(value, dict) else None
    if not isinstance(score, numbers.Real) and not (hasattr(score, "shape") and math.prod(score.shape) == 1):
        return None
    number = float(score.item() if hasattr(score, "item") else score)
    return None if math.isnan(number) else number
