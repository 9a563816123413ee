"""What the ranks logged."""

from __future__ import annotations

import importlib
import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from nbddp._run.curve import Curve
from nbddp._run.value_texts import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


Record = tuple[str, int, float, float]  # name, step, value and time


class _Series:
    """One name's records, in columns: a million of them take 32 MB."""

    def __init__(self, sizes: Mapping[tuple[int, int], int]) -> None:
        self._sizes = sizes
        self.steps, self.ranks, self.values, self.times = array("q"), array("i"), array("d"), array("d")
        self.attempts = array("i")
        self.curve = Curve()

    def add(self, step: int, rank: int, value: float, when: float, attempt: int) -> None:
        self.steps.append(step)
        self.ranks.append(rank)
        self.values.append(value)
        self.times.append(when)
        self.attempts.append(attempt)
        self.curve.add(step, value)

    def all_rows(self) -> Iterator[tuple[int, int, float, float, int]]:
        # Not strict: a background run may be in the middle of adding a record.
        return zip(self.steps, self.ranks, self.values, self.times, self.attempts, strict=False)

    def rows(self) -> list[tuple[int, int, float, float]]:
        """Step, rank, value and time, in order, so that sums are repeatable. A later attempt replaces an earlier."""
        rows = sorted(self.all_rows(), key=itemgetter(0, 1))
        if len(set(self.attempts)) > 1:
            latest = {row[:2]: row[4] for row in rows}
            rows = [row for row in rows if row[4] == latest[row[:2]]]
        if len(set(self._sizes.values())) > 1:  # fewer ranks also replace what the others had logged
            sizes = {row[0]: self._sizes.get((row[1], row[4]), math.inf) for row in sorted(rows, key=itemgetter(3))}
            rows = [row for row in rows if row[1] < sizes[row[0]]]
        return [row[:4] for row in rows]

    def means(self) -> dict[int, float]:
        means = {}
        for step, rows in itertools.groupby(self.rows(), itemgetter(0)):
            values = [row[2] for row in rows]
            means[step] = sum(values) / len(values)
        return means


class Metrics(Mapping[str, list[float]]):
    """What `nbddp.log` recorded: `metrics["loss"]` is a list with the ranks' mean at each step."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._attempts: dict[int, int] = {}  # by rank
        self._sizes: dict[tuple[int, int], int] = {}  # the number of ranks, by rank and attempt

    def _new_series(self) -> _Series:
        return _Series(self._sizes)

    def _add(self, rank: int, records: Iterable[Record]) -> None:
        attempt = self._attempts.setdefault(rank, 0)
        for name, step, value, when in records:
            series = self._series.get(name) or self._new_series()
            series.add(step, rank, value, when, attempt)
            self._series[name] = series

    def _start(self, ranks: Iterable[int], size: int | None) -> None:
        for rank in ranks:
            self._attempts[rank] = self._attempts.get(rank, 0) + 1
            if size:
                self._sizes[rank, self._attempts[rank]] = size

    def _rewind(self, times: Mapping[int, float]) -> None:
        """Drop what these ranks logged after these times, in earlier attempts."""
        kept: dict[str, _Series] = {}
        for name, series in self._series.items():
            for step, rank, value, when, attempt in series.all_rows():
                if when <= times.get(rank, math.inf) or attempt == self._attempts[rank]:
                    (kept.get(name) or kept.setdefault(name, self._new_series())).add(step, rank, value, when, attempt)
        self._series = kept

    def _read(self, lines: Iterable[dict[str, Any]]) -> None:
        """The lines of a run folder's file."""
        for line in lines:
            if "event" not in line:
                self._add(line["rank"], [(line["name"], line["step"], float(line["value"]), line["time"])])
            elif line["event"] == "start":
                self._start(line["ranks"], line.get("size"))
            elif line["event"] == "rewind":
                self._rewind(dict(zip(line["ranks"], line["times"], strict=True)))

    def _records(self) -> dict[int, list[Record]]:
        by_rank: dict[int, list[Record]] = {}
        for name, series in self._series.items():
            for step, rank, value, when in series.rows():
                by_rank.setdefault(rank, []).append((name, step, value, when))
        return by_rank

    def _curves(self) -> dict[str, Curve]:
        return {name: series.curve for name, series in self._series.items()}

    def _last_values(self, *, exactly: bool) -> dict[str, float]:
        """A curve has it at hand, but counts a step twice that a restart has replaced."""
        has_restarted = exactly and max(self._attempts.values(), default=0) > 1
        found = list(self._series.items())
        return {name: self[name][-1] if has_restarted else series.curve.last for name, series in found}

    def _get(self, name: str) -> _Series:
        if name not in self._series:
            raise KeyError(f"{name!r} was not logged. The run logged: {', '.join(self._series) or 'nothing'}.")
        return self._series[name]

    def __getitem__(self, name: str) -> list[float]:
        return list(self._get(name).means().values())

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._series))

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        described = (f"{name}: {plural(len(values), 'step')}, last {values[-1]:.4g}" for name, values in self.items())
        return f"<Metrics {'; '.join(described) or '(empty)'}>"

    def steps(self, name: str) -> list[int]:
        """The steps that go with `metrics[name]`, in ascending order."""
        return sorted(set(self._get(name).steps))

    def to_pandas(self) -> DataFrame:
        """A row per name, step and rank, with the `value` and the `time` of logging, in Unix seconds."""
        pandas = _optional("pandas", "to_pandas()")
        rows = [(name, *row) for name in self for row in self._series[name].rows()]
        return pandas.DataFrame(rows, columns=["name", "step", "rank", "value", "time"])

    def plot(self, *names: str) -> Figure:
        """Draw a curve for each of `names`, or for all metrics, and return the matplotlib figure."""
        curves = {name: self._get(name).means() for name in names or self}
        if not curves:
            raise ValueError("The run logged nothing to plot. Call nbddp.log(loss=loss) in the training loop.")
        columns = min(3, len(curves))
        rows = math.ceil(len(curves) / columns)
        figure = new_figure(4.2 * columns, 2.8 * rows)
        for place, (name, means) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.plot(list(means), list(means.values()), marker="." if len(means) < 30 else "")
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("step")
        return figure


def new_figure(width: float, height: float) -> Figure:
    _optional("matplotlib.pyplot", "plot()")
    from nbddp._run import inline_figure

    return inline_figure.new(width, height)


def _optional(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(f"{user} needs {package}: pip install {package}", name=package) from error
