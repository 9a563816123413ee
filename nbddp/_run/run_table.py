"""Runs as a table, in text or in HTML."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from nbddp._run import listing, standings, value_texts
from nbddp._run.goal import Goal
from nbddp._run.listing import Entry, ListedSweep
from nbddp._run.run import Run
from nbddp._run.standings import Standing
from nbddp._run.summary import by_interest

_MOST_ROWS, _MOST_METRICS, _REMARK_WIDTH = 60, 4, 120
_CELL = "text-align: left; padding: 3px 6px; white-space: nowrap"
_GREEN, _AMBER = "#2da44e", "#d29922"
_COLOURS = {"running": "#2f81f7", "finished": _GREEN, "pruned": "#888", "failed": "#e5534b"}


class _Column(NamedTuple):
    """A user's value or metric may have the heading of one of the table's own columns."""

    kind: str
    heading: str


_Row = dict[_Column, str]

_INDEX, _TRIAL, _FOLDER, _TITLE, _STATUS, _PROGRESS, _DEVICES, _AGE, _NOTE = (
    _Column("own", each) for each in ("", "trial", "folder", "title", "status", "progress", "devices", "age", "note")
)


class _Table(NamedTuple):
    columns: list[_Column]
    rows: list[_Row]
    best: _Row | None
    footer: list[str]


def labels(runs: Sequence[Run]) -> list[str]:
    """By the values in which they differ."""
    values = list(map(standings.values_of, runs))
    texts = value_texts.by_column(values, value_texts.varying(values)[0])
    return [
        value_texts.assignments(each) or f"{at}: {run._job.description.title}"
        for at, (each, run) in enumerate(zip(texts, runs, strict=True))
    ]


def progress(run: Run) -> str:
    status, steps = run._status(whole=False), standings.summary_of(run, cheaply=True).steps
    bar = next((each for each in status.bars.values() if each.total and not each.closed), None)
    parts = [f"{bar.done / bar.total:.0%}"] if bar is not None and bar.total and status.state == "running" else []
    return ", ".join([*parts, value_texts.plural(steps, "step")] if steps else parts)


def clipped(text: str, width: int = _REMARK_WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}{value_texts.GAP}"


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


def _table(entries: Sequence[Entry]) -> _Table:
    runs = {at: each for at, each in enumerate(entries) if isinstance(each, Run)}
    starts = [0]  # the index of each entry's first run, since a sweep's row stands for all its trials
    for each in entries:
        starts.append(starts[-1] + len(listing.runs_in([each])))
    goal = standings.goal_of(runs.values()) if len(runs) == len(entries) else Goal()
    found = {at: standings.standing_of(run, starts[at], goal) for at, run in runs.items() if goal.mode is not None}
    best, digits = standings.best_of([*found.values()], goal), standings.score_digits([*found.values()], goal)
    chosen = _chosen(entries, best)
    shown = {at: found.get(at) or standings.standing_of(runs[at], starts[at], goal) for at in chosen if at in runs}

    names, shared = value_texts.varying(map(standings.values_of, runs.values()))
    if not all(run._job.params for run in runs.values()):  # then they are not what all have
        names, shared = [*names, *shared], {}
    values = value_texts.by_column([standings.values_of(each.run) for each in shown.values()], names)
    texts, numbers = dict(zip(shown, values, strict=True)), _number_columns([*shown.values()], goal)
    are_trials = len(runs) == len(entries) and all(run._job.trial for run in runs.values())
    are_trials = are_trials and len({run.run_dir and run.run_dir.parent for run in runs.values()}) == 1

    rows: list[_Row] = []
    best_row, footer = None, [f"All have {value_texts.assignments(shared)}."] if shared else []
    for before, at in zip([-1, *chosen], chosen, strict=False):
        if at > before + 1:
            rows.append({_INDEX: "..."})
        if isinstance(entry := entries[at], ListedSweep):
            rows.append(_sweep_row(entry, range(starts[at], starts[at + 1])))
            continue
        row = _run_row(shown[at], texts[at], numbers, digits)
        if not are_trials:
            row.update({_FOLDER: short_path(entry.run_dir), _TITLE: entry._job.description.title})
        if best is not None and shown[at] is best:
            best_row, row[_NOTE] = row, "best" if best.state == "finished" else "best so far"
            footer.append(standings.verdict(best, goal, value_texts.assignments(texts[at]), digits))
        rows.append(row)
    if len(runs) < len(entries):
        footer.append("nbddp.list_runs(folder) gives the trials of a sweep.")
    if any(row.get(_STATUS) == "running" for row in rows):
        footer.append(f"As of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}. This table is not updated.")

    is_numbered = any(each.number != each.position for each in shown.values())
    columns = [_INDEX, *([_TRIAL] if is_numbered else []), _FOLDER, _TITLE, *(_Column("given", name) for name in names)]
    columns += [_STATUS, *numbers, _PROGRESS, _DEVICES, _AGE, _NOTE]
    return _Table([each for each in columns if any(row.get(each) for row in rows)], rows, best_row, footer)


def _chosen(entries: Sequence[Entry], best: Standing | None) -> list[int]:
    """The places of the rows that there is room for: the first, the last, the live ones and the best."""
    half = _MOST_ROWS // 2
    return [
        at
        for at, each in enumerate(entries)
        if not half <= at < len(entries) - half or listing.is_live(each) or (best is not None and each is best.run)
    ]


def _number_columns(shown: Sequence[Standing], goal: Goal) -> list[_Column]:
    """The score, and then the first of what was logged and of what was returned."""
    logged = by_interest(dict.fromkeys(name for each in shown for name in each.summary.last), goal.plotted)
    returned = list(dict.fromkeys(name for each in shown for name in each.returned if name not in logged))
    columns = [_Column("number", name) for name in (*logged[:_MOST_METRICS], *returned[:_MOST_METRICS])]
    first = [_Column("score", goal.name)] if goal.metric is not None else []
    first += [_Column("value", "value")] if goal.metric != "value" else []
    return [*first, *(each for each in columns if each.heading not in (goal.metric, *({"value"} - {*logged})))]


def _run_row(standing: Standing, values: dict[str, str], columns: Sequence[_Column], digits: int) -> _Row:
    run, numbers, value = standing.run, standing.numbers, standing.summary.value
    row = {_Column("given", name): text for name, text in values.items()}
    for column in columns:
        if column.kind == "value":
            number = standing.returned.get("value")
            row[column] = (
                value_texts.brief(value) if isinstance(value, (str, bool)) else standings.number_text(number, digits)
            )
        else:
            row[column] = standings.number_text(numbers.get(column.heading), digits if column.kind == "score" else 4)
    return {
        **row,
        _INDEX: str(standing.position),
        _TRIAL: "" if run.number is None else str(run.number),
        _STATUS: standing.state,
        _PROGRESS: progress(run),
        _DEVICES: run._job.description.where,
        _AGE: _age(listing.age_of(run)),
        _NOTE: clipped(standing.remark),
    }


def _sweep_row(entry: ListedSweep, places: range) -> _Row:
    facts, (state, outcome) = entry.sweep.facts, entry.sweep.ending()
    goal = Goal.of(facts)
    found = [standings.standing_of(run, at, goal) for at, run in enumerate(entry.trials())]
    best, failed = standings.best_of(found, goal), next((each for each in found if each.state == "failed"), None)
    notes = [facts.get("waits_for", "") if state == "running" else "" if "blamed" in facts else outcome]
    if best is not None:
        notes.append(standings.verdict(best, goal))
    if failed is not None and failed.remark != outcome:
        notes.append(f"Trial {failed.number} failed: {failed.remark}")
    return {
        _INDEX: f"{places[0]}-{places[-1]}" if len(places) > 1 else "".join(map(str, places)),
        _FOLDER: short_path(entry.sweep.path),
        _TITLE: f"{facts['title']} (sweep)",
        _STATUS: state,
        _PROGRESS: standings.counts((each.state for each in found), len(facts["trials"]), is_live=state == "running"),
        _DEVICES: facts.get("where", ""),
        _AGE: _age(entry.age),
        _NOTE: ". ".join(clipped(each.rstrip(".")) for each in notes if each),
    }


def text(entries: Sequence[Entry]) -> str:
    table = _table(entries)
    lines = [[value_texts.brief(each.heading) for each in table.columns]]
    lines += ([row.get(each, "") for each in table.columns] for row in table.rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*body, *table.footer]) if table.rows else "No runs."


def html(entries: Sequence[Entry]) -> str:
    """A note gets a line under its row, since a last column is often beyond the page's edge."""
    table = _table(entries)
    if not table.rows:
        return "No runs."
    columns = [each for each in table.columns if each != _NOTE]
    heading = "".join(f'<th style="{_CELL}">{escape(value_texts.brief(each.heading))}</th>' for each in columns)
    body = "".join(_html_row(row, columns, is_best=row is table.best) for row in table.rows)
    parts = [f'<table style="margin: 0 0 4px"><thead><tr>{heading}</tr></thead><tbody>{body}</tbody></table>']
    parts += (f'<div style="font-size: 12px">{escape(each)}</div>' for each in table.footer)
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(parts)}</div>'


def _html_row(row: _Row, columns: Sequence[_Column], *, is_best: bool) -> str:
    state, note = row.get(_STATUS, ""), escape(row.get(_NOTE, ""))
    texts = {each: escape(row.get(each, "")) for each in columns}
    if state:
        dot = f'<span style="color: {_COLOURS.get(state, _AMBER)}">&#9679;</span>'
        texts[_STATUS] = f"{dot} {state}, {note}" if is_best else f"{dot} {state}"
    wrapped = "text-align: left; padding: 3px 6px; white-space: normal; min-width: 18ch"
    cells = "".join(
        f'<td style="{wrapped if each in (_PROGRESS, _DEVICES) and len(text) > 24 else _CELL}">{text}</td>'
        for each, text in texts.items()
    )
    tint = f"{_GREEN if state == 'finished' else _AMBER}22; font-weight: bold" if is_best else "none"
    below = f'<td></td><td colspan="{len(columns) - 1}" style="{wrapped}; padding-top: 0; opacity: .75">{note}</td>'
    return f'<tr style="border-top: 1px solid #8883; background: {tint}">{cells}</tr>' + (
        f'<tr style="background: none">{below}</tr>' if note and not is_best else ""
    )
