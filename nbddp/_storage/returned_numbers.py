"""The numbers in a return value. A trial's run.json has them, so that a table need not unpickle the value."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
from typing import Any

_MOST_KEYS, _MOST_TRIED, _LONGEST_KEY = 32, 256, 100


def as_number(value: Any) -> float | None:
    """A number, or a tensor or an array of one element, as a plain number. None for anything else."""
    with contextlib.suppress(Exception):  # as for a tensor on the meta device, which must not fail its trial
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            number = float(value)
            return int(value) if isinstance(value, int) else number
    return None


def in_dict(value: dict[Any, Any], metric: str | None = None) -> dict[str, float]:
    """The first numbers of a dict, which may have one for each sample. `metric` is always among them if it is there."""
    tried = itertools.islice(value, _MOST_TRIED)
    names = [metric] if metric is not None and metric in value else []
    names += (name for name in tried if isinstance(name, str) and len(name) <= _LONGEST_KEY and name != metric)
    found = ((str(name), number) for name in names if (number := as_number(value[name])) is not None)
    return dict(itertools.islice(found, _MOST_KEYS))
