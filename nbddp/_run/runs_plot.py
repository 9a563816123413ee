"""`Runs.plot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbddp._run import run_table, standings
from nbddp._run.goal import Goal
from nbddp._run.metrics import new_figure
from nbddp._run.run import Run
from nbddp._run.summary import by_interest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 10  # matplotlib's colours repeat after these


def draw(runs: Sequence[Run], metric: str | None, goal: Goal) -> Figure:
    """Of many curves, the best get a colour and a label, and the others are grey."""
    everyone = [standings.standing_of(run, at, goal) for at, run in enumerate(runs)]
    logged = [standings.summary_of(run).last for run in runs]
    if metric is None:
        metric = next(iter(by_interest(dict.fromkeys(name for each in logged for name in each), goal.plotted)), None)
    found = [each for each in everyone if metric in logged[each.position]]
    if metric is None:
        raise ValueError("The runs logged nothing to plot. Call nbddp.log(loss=loss) in the training loop.")
    if not found:
        raise KeyError(f"{metric!r} was not logged. {standings.what_they_have(everyone)}")
    best, named = standings.best_of(everyone, goal), standings.best_first(found, goal)[:_MOST_LABELS]
    labels = dict(zip((each.position for each in named), run_table.labels([each.run for each in named]), strict=True))
    figure = new_figure(8.5, 4)
    axes = figure.add_subplot()
    for each in found:
        steps, values = each.run.metrics.steps(metric), each.run.metrics[metric]
        steps, values = steps[: len(values)], values[: len(steps)]  # a live run may have logged in between
        look: dict[str, Any] = {"color": "#999", "alpha": 0.4, "linewidth": 1, "zorder": 1}
        if each.position in labels:
            label = labels[each.position] if each.run.params else f"{each.number}: {each.run._job.description.title}"
            label = label if each.number == each.position or not each.run.params else f"{each.name}: {label}"
            marks = [*(["best"] if each is best else []), *([] if each.state == "finished" else [each.state])]
            look = {"label": f"{label} ({', '.join(marks)})" if marks else label}
        if each is best:
            look.update(linewidth=2.5, zorder=3)
        axes.plot(steps, values, marker="." if len(steps) < 30 else "", **look)
        each.run._job.control.rest()
    axes.set_title(metric, parse_math=False)
    axes.set_xlabel("step")
    title = f"{len(named)} of {len(found)}" if len(named) < len(found) else None
    for text in figure.legend(loc="outside right upper", fontsize="small", title=title).get_texts():
        text.set_parse_math(False)
    return figure
