"""How each run stands, and which is the best. The display, the tables and `Runs.best` all ask here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbddp._run import value_texts
from nbddp._run.goal import Goal
from nbddp._run.run import Run
from nbddp._run.summary import Summary, by_interest
from nbddp._storage import returned_numbers

_ORDER = ("finished", "running", "pruned", "interrupted", "stopped", "NaN", "failed")
_UNFINISHED = {
    "running": "is still running",
    "pruned": "was pruned",
    "interrupted": "was interrupted",
    "stopped": "was stopped",
}


class Standing(NamedTuple):
    run: Run
    position: int  # among the runs that are compared
    state: str  # one of `_ORDER`
    score: float | None
    summary: Summary
    returned: dict[str, float]  # the numbers in its return value, by the headings of their columns

    @property
    def number(self) -> int:
        trial = self.run._job.trial
        return self.position if trial is None or trial.number is None else trial.number

    @property
    def name(self) -> str:
        trial = self.run._job.trial
        return f"{'run' if trial is None or trial.number is None else 'trial'} {self.number}"

    @property
    def numbers(self) -> dict[str, float]:
        """All that it logged last or returned. As for the score, what was logged counts first."""
        return {**self.returned, **self.summary.last}

    @property
    def has_score(self) -> bool:
        return self.score is not None and not math.isnan(self.score)

    @property
    def remark(self) -> str:
        """Why it failed, or which of its numbers is NaN."""
        if self.state == "failed":
            return self.run._job.cause
        broken = [name for name in by_interest(self.numbers) if math.isnan(self.numbers[name])]
        return f"{value_texts.brief(broken[0])} is NaN" if broken else ""

    @property
    def note(self) -> str:
        """All that `Run.status` does not say."""
        return ", ".join(filter(None, [self.state if self.state in ("pruned", "interrupted") else "", self.remark]))


def summary_of(run: Run, *, cheaply: bool = False) -> Summary:
    run._status(whole=False)
    return run._job.control.summary(run._job, cheaply=cheaply)


def values_of(run: Run) -> Mapping[str, Any]:
    """A trial's values as every kernel shows them, without a call to the `repr` of a user's object."""
    trial = run._job.trial
    return run._job.params if trial is None or trial.values is None else trial.values


def goal_of(runs: Iterable[Run]) -> Goal:
    """The goal that all these runs have, as the trials of one sweep do."""
    goals = {Goal() if run._job.trial is None else run._job.trial.goal for run in runs}
    return goals.pop() if len(goals) == 1 else Goal()


def standing_of(run: Run, position: int, goal: Goal, *, may_load: bool = False) -> Standing:
    """`may_load` allows for unpickling a return value whose numbers its folder does not list."""
    status = run.status  # first, so that a run that has just finished is not judged by an earlier summary
    state = run._job.state_name(status)
    summary = summary_of(run, cheaply=goal.mode is None or status == "failed")
    returned = _numbers_in(summary.value, goal)
    score = _score(goal, summary, returned, summary.value)
    if score is None and may_load and status == "finished":
        value = run._job.control.value(run._job, 0)
        score = _score(goal, summary, returned := _numbers_in(value, goal), value)
    standing = Standing(run, position, state, score, summary, returned)
    return standing._replace(state="NaN") if state == "finished" and _has_ended_in_nan(standing) else standing


def _numbers_in(value: Any, goal: Goal) -> dict[str, float]:
    if isinstance(value, dict):
        return returned_numbers.in_dict(value, goal.metric)
    if isinstance(value, list) and 1 < len(value) <= 8:  # a study's objectives
        return returned_numbers.in_dict({f"value {at}": each for at, each in enumerate(value)})
    number = returned_numbers.as_number(value[0] if isinstance(value, list) and len(value) == 1 else value)
    return {} if number is None else {"value": number}


def _score(goal: Goal, summary: Summary, returned: dict[str, float], value: Any) -> float | None:
    if goal.metric is None:
        return None if isinstance(value, dict) else returned.get("value")
    return summary.last.get(goal.metric, returned.get(goal.metric))


def _has_ended_in_nan(standing: Standing) -> bool:
    """By its score. Without one, by what it returned, by its first metric and by its losses."""
    if standing.score is not None:
        return math.isnan(standing.score)
    numbers = standing.numbers
    objectives = standing.returned if isinstance(standing.summary.value, list) else ()
    names = [*by_interest(numbers)[:1], *objectives, *(name for name in numbers if "loss" in name)]
    return any(math.isnan(numbers[name]) for name in names)


def best_of(standings: Sequence[Standing], goal: Goal) -> Standing | None:
    """The finished run with the best score. Only if there is none, the best of those that are unfinished.

    Never a NaN or a failed run, and none without a direction. Of equal scores, the first trial's wins.
    """
    if goal.mode is None:
        return None
    scored = [each for each in standings if each.has_score and each.state != "failed"]
    finished = [each for each in scored if each.state == "finished"]
    return min(finished or scored, key=lambda each: _by_score(each, goal), default=None)


def best_first(standings: Sequence[Standing], goal: Goal) -> list[Standing]:
    """The best, then the finished, the running, the unfinished and the failed, each by their scores."""
    best = best_of(standings, goal)
    return sorted(standings, key=lambda each: (each is not best, _ORDER.index(each.state), _by_score(each, goal)))


def _by_score(standing: Standing, goal: Goal) -> tuple[bool, float, int]:
    if goal.mode is None or standing.score is None or not standing.has_score:
        return True, 0.0, standing.number
    return False, standing.score if goal.mode == "min" else -standing.score, standing.number


def score_digits(standings: Sequence[Standing], goal: Goal) -> int:
    """As many as show why the best is ahead of the next."""
    scores = [each.score for each in best_first(standings, goal)[:2] if each.score is not None]
    return min(8, value_texts.digits_to_tell_apart(scores)) if goal.mode is not None else 4


def number_text(number: float | None, digits: int = 4) -> str:
    if number is None or isinstance(number, int):
        return "" if number is None else str(number)
    return "NaN" if math.isnan(number) else f"{number:.{digits}g}"


def verdict(best: Standing, goal: Goal, values: str = "", digits: int = 4) -> str:
    """A sentence that names the best run, and says so if that has not finished."""
    what = f"{'Highest' if goal.mode == 'max' else 'Lowest'} {value_texts.cut(goal.name, 100)}"
    where = f"{number_text(best.score, digits)}, in {best.name}{f' ({values})' if values else ''}"
    if best.state == "finished":
        return f"{what}: {where}"
    return f"None has finished with a score. {what} so far: {where}, which {_UNFINISHED[best.state]}"


def what_they_have(standings: Sequence[Standing]) -> str:
    """The names that a score could have, for a user who gave another."""
    logged = dict.fromkeys(name for each in standings for name in each.summary.last)
    keys = dict.fromkeys(name for each in standings for name in each.returned)
    said = f"The runs logged: {value_texts.cut(', '.join(logged), 400) or 'nothing'}."
    if list(keys) == ["value"]:
        return f"{said} They returned a number, which is the score if no metric is named."
    return f"{said} They returned: {value_texts.cut(', '.join(keys), 400)}." if keys else said


def counts(states: Iterable[str], planned: int, *, is_live: bool) -> str:
    """How many of a sweep's trials are in each state."""
    found = Counter(states)
    parts = [f"{found['finished']} done"]
    parts += (f"{found[each]} {each}" for each in ("NaN", "pruned", "interrupted") if found[each])
    parts.append(f"{found['failed']} failed")
    if is_live:
        parts += (f"{found['running']} running", f"{planned - found.total()} waiting")
    elif planned > found.total():
        parts.append(f"{planned - found.total()} not started")
    return ", ".join(parts)
