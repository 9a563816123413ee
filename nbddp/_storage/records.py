"""The lines of `metrics.jsonl`. It is only ever appended to, so a resume marks what it replaces and deletes nothing."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_quoted = functools.lru_cache(1000)(json.dumps)


def values(rank: int, records: Iterable[tuple[str, int, float, float]]) -> str:
    return "".join(
        f'{{"name": {_quoted(name)}, "step": {step}, "rank": {rank}, "value": '
        + (repr(value) if math.isfinite(value) else f'"{value}"')  # JSON has no NaN
        + f', "time": {when!r}}}\n'
        for name, step, value, when in records
    )


def start(ranks: Iterable[int]) -> str:
    """What these ranks log from here on replaces what they logged at the same steps before."""
    return json.dumps({"event": "start", "ranks": list(ranks)}) + "\n"


def rewind(times: dict[int, float]) -> str:
    """What each rank logged after its time, and before its latest start, is void."""
    return json.dumps({"event": "rewind", "ranks": list(times), "times": list(times.values())}) + "\n"


def read(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open(path, encoding="utf-8", errors="replace") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue  # the writer was killed in the middle of it
