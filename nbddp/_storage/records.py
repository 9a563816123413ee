"""The lines of `metrics.jsonl`. It is only ever appended to, so a resume marks what it replaces and deletes nothing."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_NOT_FINITE = ("nan", "inf", "-inf")
_quoted = functools.lru_cache(1000)(json.dumps)


def values(rank: int, records: Iterable[tuple[str, int, float, float]]) -> str:
    return "".join(
        f'{{"name": {_quoted(name)}, "step": {step}, "rank": {rank}, "value": '
        + (repr(value) if math.isfinite(value) else f'"{value}"')  # JSON has no NaN
        + f', "time": {when!r}}}\n'
        for name, step, value, when in records
    )


def start(ranks: Iterable[int], size: int) -> str:
    """What these ranks log from now on replaces what they, and those beyond `size`, logged at the same steps."""
    return json.dumps({"event": "start", "ranks": list(ranks), "size": size}) + "\n"


def rewind(times: dict[int, float]) -> str:
    """What each rank logged after its time, and before its latest start, is void."""
    return json.dumps({"event": "rewind", "ranks": list(times), "times": list(times.values())}) + "\n"


def read(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open(path, "rb") as file:
            yield from read_on(file)


def _is_ours(line: Any) -> bool:
    """As opposed to a line that another program has added."""
    match line:
        case {"event": "start", "ranks": list(ranks)}:
            return all(type(rank) is int for rank in ranks) and type(line.get("size", 0)) is int
        case {"event": "rewind", "ranks": list(ranks), "times": list(times)}:
            return len(ranks) == len(times) and all(type(each) in (int, float) for each in (*ranks, *times))
        case {"event": _}:
            return False
        case {"name": str(), "step": int(step), "rank": int(rank), "value": value, "time": int() | float()}:
            return abs(step) < 2**63 and 0 <= rank < 2**31 and (type(value) in (int, float) or value in _NOT_FINITE)
    return False


def read_on(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """The whole lines from the file's position on. It stays in front of one that is still being written."""
    while (line := file.readline()).endswith(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):  # a writer was killed in the middle of it
            if _is_ours(record := json.loads(line.decode(errors="replace"))):
                yield record
    file.seek(-len(line), os.SEEK_CUR)
