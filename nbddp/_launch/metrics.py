"""What the ranks logged."""

from __future__ import annotations

import importlib
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class _Series:
    """One name's records, in columns: a million of them take 28 MB."""

    def __init__(self) -> None:
        self.steps, self.ranks, self.values, self.times = array("q"), array("i"), array("d"), array("d")

    def means(self) -> dict[int, float]:
        by_step: dict[int, list[float]] = {}
        for _, step, value in sorted(zip(self.ranks, self.steps, self.values, strict=True), key=lambda row: row[0]):
            by_step.setdefault(step, []).append(value)  # in rank order, so that the sum is repeatable
        return {step: sum(by_step[step]) / len(by_step[step]) for step in sorted(by_step)}


class Metrics(Mapping[str, list[float]]):
    """What `nbddp.log` recorded: `metrics["loss"]` is a list with the ranks' mean at each step."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def _add(self, rank: int, records: Iterable[tuple[str, int, float, float]]) -> None:
        for name, step, value, when in records:
            series = self._series.get(name) or self._series.setdefault(name, _Series())
            series.steps.append(step)
            series.ranks.append(rank)
            series.values.append(value)
            series.times.append(when)

    def _get(self, name: str) -> _Series:
        if name not in self._series:
            raise KeyError(f"{name!r} was not logged. The run logged: {', '.join(self._series) or 'nothing'}.")
        return self._series[name]

    def __getitem__(self, name: str) -> list[float]:
        return list(self._get(name).means().values())

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        described = (f"{name}: {len(values)} steps, last {values[-1]:.4g}" for name, values in self.items())
        return f"<Metrics {'; '.join(described) or '(empty)'}>"

    def steps(self, name: str) -> list[int]:
        """The steps that go with `metrics[name]`, in ascending order."""
        return sorted(set(self._get(name).steps))

    def to_pandas(self) -> DataFrame:
        """A row per name, step and rank, with the `value` and the `time` of logging, in Unix seconds."""
        pandas = _optional("pandas", "to_pandas()")
        rows = [
            (name, *row)
            for name, series in self._series.items()
            for row in sorted(zip(series.steps, series.ranks, series.values, series.times, strict=True))
        ]
        return pandas.DataFrame(rows, columns=["name", "step", "rank", "value", "time"])

    def plot(self, *names: str) -> Figure:
        """Draw a curve for each of `names`, or for all metrics, and return the matplotlib figure."""
        pyplot = _optional("matplotlib.pyplot", "plot()")
        curves = {name: self._get(name).means() for name in names or self}
        if not curves:
            raise ValueError("The run logged nothing to plot. Call nbddp.log(loss=loss) in the training loop.")
        columns = min(3, len(curves))
        rows = math.ceil(len(curves) / columns)
        figure: Figure = pyplot.figure(figsize=(4.2 * columns, 2.8 * rows), layout="constrained")
        for place, (name, means) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.plot(list(means), list(means.values()), marker="." if len(means) < 30 else "")
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("step")
        return figure


def _optional(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(f"{user} needs {package}: pip install {package}", name=package) from error
