"""What a run and its watchers say to each other, and how a watcher's copy of the status is kept up.

A watcher asks for each update, and gets it in a segment. So the run never waits for one, however slow it is.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbddp._run.description import Description
from nbddp._run.status import Status
from nbddp._storage.folder import RunFolder
from nbddp._transfer.memory.segment import Segment

VERSION = 1  # of these messages, and of the classes in an update. A watcher of another reads the folder's files.

# The first item of each message, which is a tuple of plain values.
NEXT, STOP, PRESS, PEEK = "next", "stop", "press", "peek"  # from a watcher
UPDATE, SEGMENTS, PEEKED = "update", "segments", "peeked"  # to it

_COLUMNS = ("steps", "ranks", "values", "times", "attempts")
_APART = ("metrics", "output", "images", "folder", "state")

Event = tuple[str, tuple[Any, ...]]  # a method of `Observer`, and its arguments


@dataclass
class Update:
    description: Description
    fields: dict[str, Any]  # the status's small ones
    state: Any
    folder: str | None
    facts: dict[str, Any]  # as in run.json
    is_first: bool
    starts_over: bool  # the metrics, as after a rewind
    attempts: tuple[dict[int, int], dict[tuple[int, int], int]]
    series: dict[str, tuple[Any, list[Any]]]  # by name, its curve and what is new in each column
    output: dict[int, str]
    cells: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    outcome: Any = None  # in the last one for the kernel that started a detached run


class Cursor:
    """How much one watcher has."""

    def __init__(self) -> None:
        self._series: object = None
        self._rows: dict[str, int] = {}
        self._texts: dict[int, int] = {}

    def advance(self, description: Description, status: Status, facts: dict[str, Any], *, is_last: bool) -> Update:
        """Until the last, the run counts as running, so that nobody looks for a result that is not yet stored."""
        logged, is_first = status.metrics, self._series is None
        if starts_over := self._series is not logged._series:
            self._series, self._rows = logged._series, {}
        series = {
            name: (each.curve, [getattr(each, column)[had:] for column in _COLUMNS])
            for name, each in logged._series.items()
            if (had := self._rows.get(name, 0)) < len(each.steps)
        }
        output = {rank: "".join(texts[self._texts.get(rank, 0) :]) for rank, texts in status.output.items()}
        self._rows = {name: len(each.steps) for name, each in logged._series.items()}
        self._texts = {rank: len(texts) for rank, texts in status.output.items()}
        return Update(
            description,
            {name: value for name, value in vars(status).items() if name not in _APART},
            status.state if is_last else "running",
            None if status.folder is None else str(status.folder.path),
            facts,
            is_first,
            starts_over,
            (logged._attempts, logged._sizes),
            series,
            {rank: text for rank, text in output.items() if text},
        )


def apply(update: Update, status: Status) -> None:
    """All but the state, which is the caller's to set once it has done the rest."""
    logged = status.metrics
    logged._attempts = update.attempts[0]
    logged._sizes.update(update.attempts[1])
    known = {} if update.starts_over else dict(logged._series)
    for name, (curve, columns) in update.series.items():
        series = known.get(name) or known.setdefault(name, logged._new_series())
        series.curve = curve
        for column, new in zip(_COLUMNS, columns, strict=True):
            getattr(series, column).extend(new)
    logged._series = known
    vars(status).update(update.fields, **({"output": {}} if update.is_first else {}))
    for rank, text in update.output.items():
        status.add_output(rank, text)
    if update.folder is None:
        return
    if status.folder is None or str(status.folder.path) != update.folder:
        status.set_folder(RunFolder(update.folder))
    with contextlib.suppress(OSError):
        status.images._read(Path(update.folder))


def dump(content: object) -> tuple[Segment, list[Segment]]:
    """A segment with the pickle, and the segments that it refers to."""
    inside: list[Segment] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is not Segment:
                return NotImplemented
            inside.append(obj)
            return _segment_at, (len(inside) - 1,)

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(content)
    (segment := Segment()).write(0, [file.getbuffer()])
    return segment, inside


def _segment_at(index: int) -> Segment:
    raise pickle.UnpicklingError("only `load` knows the segments")


def load(fd: int, inside: Sequence[Segment] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return inside.__getitem__ if found is _segment_at else found

    with Segment(fd) as segment:
        return Unpickler(io.BytesIO(segment.whole())).load()
