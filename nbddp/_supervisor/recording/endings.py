"""Writes what a run ended with: its error, and a summary for tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, BinaryIO

from nbddp._compat import cell_files
from nbddp._protocol import messages
from nbddp._run.status import Status
from nbddp._run.summary import thinned
from nbddp._storage.result_files import ResultFiles
from nbddp._supervisor.decisions.failures import Failure
from nbddp._transfer.memory.segment import Segment


def copy(segment: Segment, file: BinaryIO) -> None:
    buffer = memoryview(bytearray(min(segment.size, 1 << 24)))
    for offset in range(0, segment.size, len(buffer)):
        piece = buffer[: segment.size - offset]
        segment.read_into(offset, piece)
        file.write(piece)


def write_summary(files: ResultFiles, status: Status, metric: str | None) -> None:
    """`metric` is a sweep's, whose curve is always kept."""
    last = {name: status.metrics[name][-1] for name in status.metrics}
    times = [view.step_times for view in status.ranks]
    files.write_json(files.summary, {"last": last, "curves": thinned(status.metrics, metric), "step_times": times})


def write_error(files: ResultFiles, failure: Failure | None, error: Exception | None) -> None:
    """`error` is the supervisor's own."""
    if failure is None:
        own = {"type_name": type(error).__name__, "module": type(error).__module__, "text": str(error)}
        return files.write_json(files.error, {"raised": own})
    content: dict[str, Any] = {"rank": failure.rank, "ranks": failure.size, "text": failure.text}
    if failure.raised is not None:
        raised = failure.raised.message.error
        content["raised"] = dataclasses.asdict(raised, dict_factory=_without_objects)
        content["cells"] = cell_files.export(frame.file for each in _chain(raised) for frame in each.frames)
    files.write_json(files.error, content)


def _without_objects(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "forms"}


def _chain(error: messages.RemoteError | None) -> Iterator[messages.RemoteError]:
    while error is not None:
        yield error
        error = error.cause
