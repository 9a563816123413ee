"""A sweep's trials: checked, and spelled out."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbddp._kernel import arguments
from nbddp._kernel.experiments.items import read_at_most
from nbddp._run import value_texts

MOST_TRIALS = 100_000
_LONGEST_TEXT = 400
_FEWER = "Give fewer values, n_trials, or an Optuna study."
_FORMS = 'a dict of lists, such as {"lr": [0.1, 0.01]}, a list of dicts, or an Optuna study'


def is_study(trials: Any) -> bool:
    return isinstance(trials, getattr(sys.modules.get("optuna"), "Study", ()))


def spelled_out(fn: Any, trials: Any, most: int | None) -> list[dict[str, Any]]:
    """Give each trial's values by name, for the first `most` trials."""
    most = min(most or MOST_TRIALS + 1, MOST_TRIALS + 1)
    if isinstance(trials, Mapping):
        for name, values in trials.items():
            if isinstance(values, (str, bytes, Mapping, set, frozenset)) or not isinstance(values, Iterable):
                raise TypeError(f"trials[{name!r}] must be a list of the values to try. For one, put it in [ ].")
        columns = [read_at_most(values, most, f"trials[{name!r}]", _FEWER) for name, values in trials.items()]
        rows = itertools.islice(itertools.product(*columns), most if columns else 0)
        found = [dict(zip(trials, row, strict=True)) for row in rows]
    elif isinstance(trials, Iterable) and not isinstance(trials, (str, bytes)):
        found = read_at_most(trials, most, "trials", _FEWER)
    else:
        raise TypeError(f"trials must be {_FORMS}, not {type(trials).__name__}.")
    if len(found) > MOST_TRIALS:
        raise ValueError(f"That is over {MOST_TRIALS:,} trials. {_FEWER}")
    if not all(isinstance(each, Mapping) and all(isinstance(name, str) for name in each) for each in found):
        raise TypeError(f"trials must be {_FORMS}. Each trial's values go by the names of the function's arguments.")
    if not found:
        raise ValueError(f"There is nothing to try. trials must be {_FORMS}, and none of them empty.")
    for each in {tuple(each): each for each in found}.values():
        arguments.check_call(fn, (), each, launcher="sweep")
    return list(map(dict, found))


def for_json(value: Any) -> Any:
    """A plain value as it is, and any other as a short text."""
    value = value.item() if type(value).__module__ == "numpy" and not getattr(value, "shape", 1) else value
    if type(value) in (list, tuple) and len(value) <= 20:
        return list(map(for_json, value))
    is_plain = type(value) in (bool, int, float, str, type(None))
    return value if is_plain else value_texts.cut(value_texts.whole(value), _LONGEST_TEXT)
