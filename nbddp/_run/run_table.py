"""Runs as a table, in text or in HTML."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from nbddp._run.run import Run
from nbddp._run.summary import Summary

_MOST_ROWS, _MOST_METRICS = 60, 4
_COLOURS = {"running": "#2f81f7", "finished": "#2da44e", "stopped": "#d29922", "failed": "#e5534b"}


def summary_of(run: Run, *, cheaply: bool = False) -> Summary:
    run._status(whole=False)
    return run._job.control.summary(run._job, cheaply=cheaply)


def is_scalar(value: Any) -> bool:
    return isinstance(value, (numbers.Number, str))


def brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else getattr(value, "__name__", None) or repr(value)
    text = " ".join(str(text).split())
    return text if len(text) <= 40 else f"{text[:39]}\N{HORIZONTAL ELLIPSIS}"


def values_text(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in params.items())


def labels(runs: Sequence[Run]) -> list[str]:
    """By the values in which they differ."""
    shown = [{name: brief(value) for name, value in run.params.items()} for run in runs]
    differing = (
        {name: text for name, text in each.items() if any(other.get(name) != text for other in shown)} for each in shown
    )
    return [
        values_text(each) or f"{at}: {run._job.description.title}"
        for at, (each, run) in enumerate(zip(differing, runs, strict=True))
    ]


def progress(run: Run) -> str:
    status, steps = run._status(whole=False), summary_of(run, cheaply=True).steps
    bar = next((each for each in status.bars.values() if each.total and not each.closed), None)
    parts = [f"{bar.done / bar.total:.0%}"] if bar is not None and bar.total and status.state == "running" else []
    return ", ".join([*parts, f"{steps:,} steps"] if steps else parts)


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def short_path(path: os.PathLike[str] | None) -> str:
    try:
        return "" if path is None else os.fspath(path).removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # the working directory was deleted
        return str(path)


def _rows(runs: Sequence[Run]) -> list[list[str]]:
    """With the heading, and without empty columns."""
    half = _MOST_ROWS // 2
    chosen = {at: run for at, run in enumerate(runs) if len(runs) <= _MOST_ROWS or not half <= at < len(runs) - half}
    summaries = {at: summary_of(run, cheaply=True) for at, run in chosen.items()}
    metrics = list(dict.fromkeys(name for each in summaries.values() for name in each.curves))[:_MOST_METRICS]
    are_trials = all(run.params for run in runs) and len({run.run_dir and run.run_dir.parent for run in runs}) == 1
    params = list(dict.fromkeys(name for run in chosen.values() for name in run.params))
    rows = [["", "folder", "title", *params, "status", "value", *metrics, "progress", "devices", "age"]]
    for at, run in chosen.items():
        job, summary, own = run._job, summaries[at], run.params
        rows.append(
            [
                str(at),
                *(("", "") if are_trials else (short_path(run.run_dir), job.description.title)),
                *(brief(own[name]) if name in own else "" for name in params),
                run.status,
                brief(summary.value) if is_scalar(summary.value) else "",
                *(brief(summary.last[name]) if name in summary.last else "" for name in metrics),
                progress(run),
                job.description.where,
                _age(job.status.clock() - job.status.started),
            ]
        )
    kept = [column for column in zip(*rows, strict=True) if any(column[1:])]
    rows = [list(row) for row in zip(*kept, strict=True)]
    return rows if len(runs) <= _MOST_ROWS else [*rows[: half + 1], ["..."] * len(kept), *rows[half + 1 :]]


def text(runs: Sequence[Run]) -> str:
    rows = _rows(runs)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows) or "No runs."


def html(runs: Sequence[Run]) -> str:
    if not (rows := _rows(runs)):
        return "No runs."
    left = 'style="text-align: left; white-space: nowrap"'
    status = len(rows[0]) - 1 - rows[0][::-1].index("status")

    def cell(at: int, text: str) -> str:
        dot = f'<span style="color: {_COLOURS[text]}">&#9679;</span> ' if at == status and text in _COLOURS else ""
        return f"<td {left}>{dot}{escape(text)}</td>"

    heading = "".join(f"<th {left}>{escape(each)}</th>" for each in rows[0])
    body = "".join(f"<tr>{''.join(cell(*each) for each in enumerate(row))}</tr>" for row in rows[1:])
    table = f"<table><thead><tr>{heading}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{table}</div>'
