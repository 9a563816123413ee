"""Several runs, side by side."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from nbddp._run import differences, goal, listing, run_table, runs_plot, standings, tracebacks, value_texts
from nbddp._run.listing import Entry, ListedSweep, Sweep
from nbddp._run.metrics import _optional
from nbddp._run.run import Run, check_timeout

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Runs(Sequence[Run]):
    """A sequence of runs that shows as a table: a sweep's trials, `list_runs()`, or any, as in `Runs([a, b])`.

    While a sweep goes on, it has the trials that have begun.

    values: what each returned.
    best(), diff(), to_pandas(), plot(): to compare them.
    wait(), stop(): for those in the background.
    run_dir: a sweep's folder.
    """

    __module__ = "nbddp"

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._entries: list[Entry] = list(runs) if isinstance(runs, Iterable) else []
        self._sweep: Sweep | None = None
        if not isinstance(runs, Iterable) or not all(isinstance(each, Run) for each in self._entries):
            raise TypeError(
                "Runs takes a list of runs, as in nbddp.Runs([a, b]). nbddp.load_run opens a folder as one."
            )

    @classmethod
    def _of(cls, sweep: Sweep) -> Runs:
        runs = cls()
        runs._sweep = sweep
        return runs

    @classmethod
    def _listing(cls, found: Iterable[Entry]) -> Runs:
        """Runs from several folders. A sweep among them gives all its trials, and is one row of the table."""
        runs = cls()
        runs._entries = listing.in_order(found)
        return runs

    def _rows(self) -> Sequence[Entry]:
        return self._entries if self._sweep is None else self._sweep.runs()

    def _all(self) -> list[Run]:
        return listing.runs_in(self._rows())

    def _live_listed_sweeps(self) -> list[Sweep]:
        return [each.sweep for each in self._entries if isinstance(each, ListedSweep) and each.was_live]

    def _outside_live_sweeps(self) -> list[Run]:
        found = (
            each.others if isinstance(each, ListedSweep) and each.was_live else listing.runs_in([each])
            for each in self._entries
        )
        return [run for each in found for run in each]

    def _goal(self) -> goal.Goal:
        return standings.goal_of(self) if self._sweep is None else goal.Goal.of(self._sweep.facts)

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

    def best(self, metric: str | None = None, *, mode: Literal["min", "max"] | None = None) -> Run:
        """The finished run with the best score: the one that a sweep's display and table mark.

        A score is a metric's last value, a key of the dict that a run returned, or else the number that it returned.
        Runs that are pruned, stopped or still going count only if none has finished with a score, and a warning then
        says so. A NaN or a failed run never counts.

        metric, mode: the score, and whether its "min" or "max" is best. Default: the sweep's, or its study's.
        """
        goal.check(metric, mode)
        own = self._goal()
        wanted = goal.Goal(metric or own.metric, mode or (own.mode if metric in (None, own.metric) else None))
        if wanted.mode is None:
            named = "" if wanted.metric is None else f"{wanted.metric!r}, "
            raise ValueError(
                f'Say which way is better: runs.best({named}mode="min"), or mode="max". After sweep(..., metric=, '
                "mode=), runs.best() needs no arguments."
            )
        found = [standings.standing_of(run, at, wanted, may_load=True) for at, run in enumerate(self)]
        if (best := standings.best_of(found, wanted)) is None:
            what = "returned a number" if wanted.metric is None else f"has a value of {wanted.metric!r}"
            raise ValueError(f"No run {what}, apart from NaNs and failed runs. {standings.what_they_have(found)}")
        if best.state != "finished":
            print(f"nbddp: {standings.verdict(best, wanted)}.", file=sys.stderr)
        return best.run

    def to_pandas(self) -> DataFrame:
        """A row per run: its values, `status`, return `value`, each metric's last value, `seconds` and `run_dir`.

        `trial` is its number in a sweep, and `note` says why it failed, or that it was pruned, interrupted or NaN.
        The arguments and the scalar variables in which the runs differ are columns too.
        """
        pandas, rows = _optional("pandas", "to_pandas()"), []
        own_goal, runs = self._goal(), list(self)
        differing = differences.columns(runs)
        for at, run in enumerate(runs):
            row, value = {**differing[at], **run.params}, run._job.control.value(run._job, 0)
            returned = (
                value
                if isinstance(value, dict) and all(map(value_texts.is_scalar, value.values()))
                else {"value": value}
            )
            standing = standings.standing_of(run, at, own_goal)
            own = {"status": run.status, **returned, **_last_values(run)}
            for name, each in (("trial", run.number), ("note", standing.note)):
                own[f"{name}_" if name in own else name] = each  # a run may have logged or returned that name
            own.update(seconds=run._job.status.elapsed, run_dir=run.run_dir and str(run.run_dir))
            rows.append({**row, **{f"{name}_" if name in row else name: each for name, each in own.items()}})
        return pandas.DataFrame(rows)

    def diff(self) -> differences.Diff:
        """What differs between the runs. It shows as a table and a patch, and has `.values` and `.code` by name."""
        return differences.Diff.of(list(self))

    def plot(self, metric: str | None = None) -> Figure:
        """Draw each run's curve of one metric, and return the matplotlib figure. The best run's is bold.

        metric: by default, the one that a sweep's display draws.
        """
        goal.check(metric, None)
        return runs_plot.draw(self._all(), metric, self._goal())

    def wait(self, timeout: float | None = None) -> Runs:
        """Wait until all have ended, and return them. One that failed does not raise here: its own `wait` does.

        After `timeout` seconds this raises TimeoutError. That, or an interrupt, leaves them going.
        """
        check_timeout(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            if self._sweep is not None:
                self._sweep.wait(timeout)
            for sweep in self._live_listed_sweeps():
                try:
                    sweep.wait(_left_until(deadline))
                except Exception:
                    if not sweep.is_over_within(0):  # as with a run, its failure is for its own `wait`
                        raise
            for run in self._outside_live_sweeps():
                _wait_for(run, _left_until(deadline))
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise
        return self

    def stop(self) -> Runs:
        """Stop those that are running between two iterations, start no more, and wait."""
        sweeps = self._live_listed_sweeps() if self._sweep is None else [self._sweep]
        for sweep in sweeps:
            sweep.interrupt(1)  # all before any is waited for, so that none starts another trial
        for sweep in sweeps:
            sweep.stop()
        for run in self._outside_live_sweeps():
            if run.status == "running":
                run._job.control.stop()
        return self.wait()

    def __repr__(self) -> str:
        return run_table.text(self._rows())

    def _repr_html_(self) -> str:
        return run_table.html(self._rows())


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
    return {name: metrics[name][-1] for name in metrics} or standings.summary_of(run).last
