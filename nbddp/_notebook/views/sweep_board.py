"""A sweep's state in words. `sweep_page.py` sets the same facts in HTML."""

from __future__ import annotations

import re
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbddp._kernel.folders.folder_sweep import FolderSweep, control_of
from nbddp._notebook.views import render
from nbddp._run import run_table, standings, value_texts
from nbddp._run.goal import Goal
from nbddp._run.run import Run
from nbddp._run.standings import Standing
from nbddp._run.summary import by_interest
from nbddp._storage import files

MOST_ROWS = 32

_ROWS_KEPT = {"running": 16}  # of each state, however many trials are ahead of them
_FEW = 3
_MOST_TRACEBACKS, _MOST_FAILURES = 4, 12
_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


class Row(NamedTuple):
    standing: Standing
    numbers: list[str]  # under `Board.headings`
    values: dict[str, str]  # those that vary
    device: str
    doing: str  # its progress; once it has ended, what went wrong or else how long it took


class Failure(NamedTuple):
    heading: str
    traceback: str


class Board(NamedTuple):
    """All that is shown of a sweep at one moment."""

    facts: dict[str, Any]
    folder: str
    state: str
    outcome: str
    goal: Goal
    trials: list[Standing]  # all that have begun, the best first
    best: Standing | None
    verdict: str  # who is the best, or why none is
    plotted: str | None
    headings: list[str]  # of the columns of numbers, the score's first
    varied: list[str]
    shared: dict[str, str]
    rows: list[Row]


def read(sweep: FolderSweep) -> Board:
    state, outcome = sweep.ending()
    facts, runs = sweep.facts, sweep.runs()
    outcome = facts.get("waits_for", "") if state == "running" else outcome
    goal = Goal.of(facts)
    trials = standings.best_first([standings.standing_of(run, at, goal) for at, run in enumerate(runs)], goal)
    best, digits, shown = standings.best_of(trials, goal), standings.score_digits(trials, goal), _with_a_row(trials)

    in_order = sorted(trials, key=lambda each: each.position)  # so that the columns stay as the ranking changes
    curves = by_interest(dict.fromkeys(name for each in in_order for name in each.summary.curves), goal.plotted)
    headings = _headings(in_order, goal, curves)
    planned = (each["params"] for each in facts["trials"])
    varied, shared = value_texts.varying(map(standings.values_of, runs) if "directions" in facts else planned)
    values = value_texts.by_column([standings.values_of(each.run) for each in shown], varied)
    rows = [_row(each, texts, headings, goal, digits) for each, texts in zip(shown, values, strict=True)]
    if best is None:
        verdict = _why_none_is_best(facts, trials, goal, headings)
    else:
        verdict = standings.verdict(best, goal, value_texts.assignments(values[0]), digits)
        verdict += _earlier_best(facts, best, goal)
    folder, plotted = run_table.short_path(sweep.path), curves[0] if curves else None
    return Board(facts, folder, state, outcome, goal, trials, best, verdict, plotted, headings, varied, shared, rows)


def _with_a_row(trials: Sequence[Standing]) -> list[Standing]:
    """The best, but with room for those that are running and for a few in each other state."""
    seen, places = Counter[str](), []
    for at, each in enumerate(trials):
        seen[each.state] += 1
        places.append((seen[each.state] > _ROWS_KEPT.get(each.state, _FEW), at))
    return [trials[at] for at in sorted(at for _, at in sorted(places)[:MOST_ROWS])]


def _headings(trials: Sequence[Standing], goal: Goal, curves: Sequence[str]) -> list[str]:
    """The score, the plotted metric and what was returned. Beside a known score, the others get less room."""
    returned = by_interest(dict.fromkeys(name for each in trials for name in each.returned))
    score = [goal.name] if goal.metric is not None or goal.mode is not None else []
    names = dict.fromkeys([*score, *(["value"] if "value" in returned else []), *curves[:1], *returned])
    return list(names)[: 3 if score else 5]


def _row(standing: Standing, values: dict[str, str], headings: Sequence[str], goal: Goal, digits: int) -> Row:
    job, known = standing.run._job, standing.numbers
    numbers = [standings.number_text(known.get(name)) for name in headings]
    if headings[:1] == [goal.name] and standing.score is not None:
        numbers[0] = standings.number_text(standing.score, digits)
    if standing.state != "running":
        return Row(standing, numbers, values, "", standing.remark or render.duration(job.status.elapsed))
    device = job.description.where.partition(" on ")[2].removeprefix("the ")
    return Row(
        standing,
        numbers,
        values,
        device,
        job.status.hang or run_table.progress(standing.run) or render.status(job).removeprefix("running"),
    )


def _why_none_is_best(facts: dict[str, Any], trials: Sequence[Standing], goal: Goal, headings: Sequence[str]) -> str:
    ended = [each for each in trials if each.state in ("finished", "NaN")]
    if ended and (goal.metric is not None or goal.mode is not None) and all(each.score is None for each in trials):
        what = "returned a number" if goal.metric is None else f"logged or returned {value_texts.brief(goal.metric)!r}"
        return f"No trial has {what}, so none is marked as best. {standings.what_they_have(trials)}"
    if goal.mode is not None or not ended or not headings or len(facts["trials"]) < 2:
        return ""
    if "directions" in facts:
        return "The study has several objectives, so no one trial is the best. See study.best_trials."
    metric = "" if headings[0] == "value" else f'metric="{value_texts.brief(headings[0])}", '
    return f'To mark the best trial, say which way is better: sweep(..., {metric}mode="min"), or mode="max".'


def _earlier_best(facts: dict[str, Any], best: Standing, goal: Goal) -> str:
    """A study may have trials from before this sweep, which `study.best_trial` counts too."""
    if goal.metric is not None or best.score is None or "earlier_best" not in facts:
        return ""
    number, value = facts["earlier_best"]
    if value < best.score if goal.mode == "min" else value > best.score:
        return f". The study's trial {number}, from before this sweep, has {standings.number_text(value)}"
    return ""


def counts(board: Board) -> str:
    states = (each.state for each in board.trials)
    return standings.counts(states, len(board.facts["trials"]), is_live=board.state == "running")


def seconds(board: Board) -> str:
    taken = board.facts.get("seconds", time.time() - board.facts["started"] if board.state == "running" else None)
    return "" if taken is None else render.duration(taken)


def left_out(board: Board) -> str:
    more = len(board.trials) - len(board.rows)
    return f"and {more:,} more, which runs.to_pandas() has" if more else ""


def how_to_go_on(board: Board) -> str:
    return f"nbddp.list_runs({board.folder!r}) opens it from any kernel."


_kinds: weakref.WeakKeyDictionary[Run, object] = weakref.WeakKeyDictionary()


def _kind_of_failure(run: Run) -> object:
    """Failures are alike if they are raised at the same line, and their messages differ only in numbers."""
    if run not in _kinds:
        folder = run._job.status.folder
        raised = {} if folder is None else files.read_json(folder.result.error).get("raised", {})
        place = [(each["function"], each["line"]) for each in raised.get("frames", ())[-1:]]
        _kinds[run] = tuple(place), _NUMBER.sub("", run._job.cause)
    return _kinds[run]


def failures(board: Board) -> list[Failure]:
    """One for each way in which trials have failed."""
    groups: dict[object, list[Standing]] = {}
    for each in sorted(board.trials, key=lambda each: each.number):
        if each.state == "failed":
            groups.setdefault(_kind_of_failure(each.run), []).append(each)
    is_raised = "blamed" in board.facts and board.facts.get("foreground")  # in the cell, with its traceback
    texts = {row.standing.run: value_texts.assignments(row.values) for row in board.rows}
    found = []
    for at, group in enumerate(list(groups.values())[:_MOST_FAILURES]):
        first, numbers = group[0], [str(each.number) for each in group[1:]]
        values = f" ({texts[first.run]})" if texts.get(first.run) else ""
        others = f"{', '.join(numbers[:12])}{f' and {len(numbers) - 12:,} more' if numbers[12:] else ''}"
        heading = f"Trial {first.number}{values} failed"
        heading += f", as did trial{'s' if numbers[1:] else ''} {others}" if numbers else ""
        if at < _MOST_TRACEBACKS and not (is_raised and at == 0):
            found.append(Failure(f"{heading}:", value_texts.cut(control_of(first.run).error_text().rstrip(), 3000)))
        else:
            found.append(Failure(f"{heading}: {run_table.clipped(first.remark, 300)}", ""))
    if len(groups) > _MOST_FAILURES:
        found.append(Failure(f"{len(groups) - _MOST_FAILURES:,} more kinds of failure are in runs.to_pandas().", ""))
    return found


def _heading(board: Board) -> str:
    return ", ".join(filter(None, [f"{board.facts['title']}: {board.state}", counts(board), seconds(board)]))


def line(board: Board) -> str:
    """For a log, while it runs."""
    running = [row for row in board.rows if row.standing.state == "running"][:4]
    parts = [_heading(board), board.verdict if board.best is not None else ""]
    for row in running:
        numbers = (
            f"{render.short(name)} {text}" for name, text in zip(board.headings, row.numbers, strict=True) if text
        )
        words = [row.standing.name, value_texts.assignments(row.values), row.device, row.doing, next(numbers, "")]
        parts.append(" ".join(filter(None, words)))
    return " | ".join(filter(None, parts))


def text(board: Board) -> str:
    cells = [["trial", "status", *map(value_texts.brief, (*board.headings, *board.varied)), ""]]
    for row in board.rows:
        standing, values = row.standing, (row.values.get(name, "") for name in board.varied)
        cells.append([str(standing.number), standing.state, *row.numbers, *values, run_table.clipped(row.doing)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = ["  ".join(map(str.ljust, each, widths)).rstrip() for each in cells] if board.rows else []
    shared = f"All have {value_texts.assignments(board.shared)}." if board.shared else ""
    parts = [_heading(board), board.verdict, *table, left_out(board), shared]
    parts += (each for failure in failures(board) for each in failure)
    return "\n".join(filter(None, [*parts, board.outcome, how_to_go_on(board)]))
