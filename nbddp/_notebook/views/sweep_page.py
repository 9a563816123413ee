"""A sweep's state, in HTML and in words. Its size does not grow with the number of trials, apart from thin curves."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from html import escape
from typing import Any, NamedTuple

from nbddp._kernel.folders.folder_sweep import control_of
from nbddp._notebook.views import render, style
from nbddp._run import run_table
from nbddp._run.run import Run
from nbddp._run.summary import Points, Summary

_WIDTH, _HEIGHT, _MARGIN = 560, 170, 6
_MOST_POINTS = 4000  # of all curves together
_MOST_ROWS = 16
_HIGHER_IS_BETTER = re.compile(r"acc|auc|bleu|dice|f1|iou|map|precision|r2|recall|reward|rouge|score", re.IGNORECASE)


class Board(NamedTuple):
    facts: dict[str, Any]
    folder: str
    state: str
    outcome: str
    runs: dict[int, Run]
    states: dict[int, str]
    summaries: dict[int, Summary]


def read(sweep: Any) -> Board:
    state, outcome = sweep.ending()
    outcome = sweep.facts.get("waits_for", "") if state == "running" else outcome
    runs = sweep.by_index()
    states = {
        at: "pruned" if run.status != "running" and control_of(run).facts.get("pruned") else run.status
        for at, run in runs.items()
    }
    summaries = {at: run_table.summary_of(run) for at, run in runs.items()}
    return Board(sweep.facts, run_table.short_path(sweep.path), state, outcome, runs, states, summaries)


def _counts(board: Board) -> str:
    counts, left = Counter(board.states.values()), len(board.facts["trials"]) - len(board.runs)
    parts = [
        f"{counts['finished']} done",
        *(f"{counts[each]} {each}" for each in ("pruned", "stopped") if counts[each]),
    ]
    parts.append(f"{counts['failed']} failed")
    if board.state == "running":
        parts += (f"{counts['running']} running", f"{left} waiting")
    elif left:
        parts.append(f"{left} not started")
    return ", ".join(parts)


def _seconds(board: Board) -> str:
    seconds = board.facts.get("seconds", time.time() - board.facts["started"] if board.state == "running" else None)
    return "" if seconds is None else render.duration(seconds)


def _metric(board: Board) -> str | None:
    names = dict.fromkeys(name for each in board.summaries.values() for name in each.curves)
    return min(names, key=lambda name: not name.startswith(("val", "eval")), default=None)


def _best(board: Board) -> tuple[int, str] | None:
    """A study says which way is better. Otherwise the metric's name does, and the text says what was taken."""
    directions, metric = board.facts.get("directions", ()), _metric(board)
    done = {at: each for at, each in board.summaries.items() if board.states[at] == "finished"}
    if len(directions) == 1 or (metric is None and not directions):
        name, is_max = "value", "maximize" in directions
        scores = {at: each.value[0] if isinstance(each.value, list) else each.value for at, each in done.items()}
    else:
        name, is_max = str(metric), bool(_HIGHER_IS_BETTER.search(str(metric))) and "loss" not in str(metric)
        scores = {at: each.last.get(name) for at, each in done.items()}
    numbers = {at: score for at, score in scores.items() if isinstance(score, (int, float)) and not math.isnan(score)}
    if not numbers:
        return None
    at = (max if is_max else min)(numbers, key=numbers.__getitem__)
    values = run_table.values_text(board.runs[at].params)
    return at, f"{'Highest' if is_max else 'Lowest'} {render.short(name)}: {numbers[at]:.4g}, in trial {at} ({values})"


def _first_failure(board: Board) -> str:
    at = next((at for at, state in board.states.items() if state == "failed"), None)
    if at is None or "blamed" in board.facts:  # which is raised
        return ""
    run = board.runs[at]
    text = control_of(run).error_text()
    return f"Trial {at} ({run_table.values_text(run.params)}) was the first to fail:\n{text[-3000:]}"


def _plot(board: Board, metric: str, best: int | None) -> str:
    curves = {at: points for at, each in board.summaries.items() if (points := each.curves.get(metric))}
    if not curves:
        return ""
    steps = [points[end][0] for points in curves.values() for end in (0, -1)]
    low = min(value for points in curves.values() for _, value in points)
    # One trial that diverges must not flatten all the others.
    peaks = sorted(max(value for _, value in points) for points in curves.values())
    high = min(peaks[-1], low + 3 * (peaks[len(peaks) // 2] - low)) if peaks[len(peaks) // 2] > low else peaks[-1]
    first, last, most = min(steps), max(steps), max(12, _MOST_POINTS // len(curves))

    def line(points: Points, colour: str, width: float, opacity: float) -> str:
        kept = [
            *points[: -1 : math.ceil(len(points) / most)],
            points[-1],
            points[-1],
        ]  # twice, so that a lone point shows
        places = (
            (
                (step - first) / (last - first) if last > first else 0.5,
                min(2.0, (value / 2 - low / 2) / (high / 2 - low / 2)) if high > low else 0.5,
            )
            for step, value in kept
        )
        path = " ".join(
            f"{_MARGIN + x * (_WIDTH - 2 * _MARGIN):.0f},{_HEIGHT - _MARGIN - y * (_HEIGHT - 2 * _MARGIN):.0f}"
            for x, y in places
        )
        width = width if len(points) > 1 else 4 + width
        return f'<polyline points="{path}" stroke="{colour}" stroke-width="{width}" opacity="{opacity:.2}"/>'

    faint = max(0.2, min(0.7, 4 / math.sqrt(len(curves)) / 2))
    lines = [line(points, "#888", 1, faint) for at, points in curves.items() if board.states[at] != "running"]
    lines += [line(points, style.BLUE, 1.5, 1.0) for at, points in curves.items() if board.states[at] == "running"]
    lines += [line(curves[best], style.GREEN, 2.5, 1.0)] if best in curves else []
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" fill="none" stroke-linecap="round" '
        'stroke-linejoin="round" style="display: block; width: 100%">'
    )
    drawing = "".join(lines)
    if board.state != "running":
        drawing = style.with_still_image(start, drawing)
    row = "display: flex; justify-content: space-between; gap: 8px"
    extent = style.muted(f"{low:.3g} to {high:.3g}") + style.muted(f"steps {first:,} to {last:,}")
    return (
        f'<div style="max-width: {_WIDTH}px; margin-top: 6px; {style.CARD}">{escape(render.short(metric))}'
        f'{start}{drawing}</svg><div style="{row}; font-size: 11px">{extent}</div></div>'
    )


def _row(board: Board, at: int, metric: str | None) -> list[str]:
    run, last = board.runs[at], board.summaries[at].last
    job = run._job
    doing = job.status.hang or run_table.progress(run) or render.status(job)
    number = f"{render.short(metric)} {last[metric]:.4g}" if metric in last else ""
    device = job.description.where.partition(" on ")[2].removeprefix("the ")
    return [f"trial {at}", run_table.values_text(run.params), device, doing, number]


def _rows(board: Board) -> list[list[str]]:
    return [_row(board, at, _metric(board)) for at, state in board.states.items() if state == "running"][:_MOST_ROWS]


def _how_to_go_on(board: Board) -> str:
    return f"nbddp.list_runs({board.folder!r}) opens it from any kernel."


def html(board: Board) -> str:
    best, metric, total = _best(board), _metric(board), len(board.facts["trials"])
    counts = Counter(board.states.values())
    shares = "".join(
        f'<div style="width: {counts[state] / total:.2%}; background: {colour}"></div>'
        for state, colour in (
            ("finished", style.GREEN),
            ("pruned", "#888"),
            ("stopped", style.AMBER),
            ("failed", style.RED),
            ("running", style.BLUE),
        )
    )
    track = "display: flex; height: 8px; border-radius: 4px; overflow: hidden; background: #8883"
    cells = [cell for row in _rows(board) for cell in (style.muted(row[0]), escape(row[1]), *map(style.muted, row[2:]))]
    failure = _first_failure(board)
    beside = f"overflow-x: auto; margin-top: 6px; padding: 3px 8px; border-left: 3px solid {style.RED}"
    parts = [
        f"<div>{style.dot(board.state)}<b>{escape(board.facts['title'])}</b> {board.state} ",
        style.muted(
            " \N{MIDDLE DOT} ".join(["", *filter(None, [f"{total} trials", board.facts["where"], _seconds(board)])])
        )
        + "</div>",
        style.grid(
            "minmax(80px, 300px) minmax(0, max-content)", [f'<div style="{track}">{shares}</div>', _counts(board)]
        ),
        style.grid("repeat(5, minmax(0, max-content))", cells, "font-size: 12px; white-space: nowrap"),
        _plot(board, metric, best and best[0]) if metric else "",
        f'<div style="margin-top: 4px">{style.dot("finished")}{escape(best[1])}</div>' if best else "",
        f'<div style="{style.CODE}; {beside}">{escape(failure)}</div>' if failure else "",
        style.notice(board.outcome, style.RED),
        f"<div>{style.muted(_how_to_go_on(board))}</div>",
    ]
    return f'<div class="nbddp tex2jax_ignore mathjax_ignore" style="{style.FONT}">{"".join(parts)}</div>'


def line(board: Board) -> str:
    heading = ", ".join(filter(None, [f"{board.facts['title']}: {board.state}", _counts(board), _seconds(board)]))
    return " | ".join([heading, *(" ".join(filter(None, row)) for row in _rows(board)[:4])])


def text(board: Board) -> str:
    best = _best(board)
    return "\n".join(
        filter(None, [line(board), best and best[1], _first_failure(board), board.outcome, _how_to_go_on(board)])
    )
