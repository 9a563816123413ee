"""What a display shows beside the metrics, as a file. It is for runs whose socket is on another machine."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
from typing import Any

from nbddp._cluster.nodes.detached_files import PROGRESS
from nbddp._protocol import messages
from nbddp._run.rank_status import RankStatus
from nbddp._run.status import Status
from nbddp._storage import files
from nbddp._supervisor.observers import Observer

_EVERY = 1.0  # seconds


class ProgressWriter(Observer):
    label = "The writer of the run's progress"

    def __init__(self, status: Status) -> None:
        self._status = status
        self._written_at, self._phase = -math.inf, ""

    def refresh(self, *, at_once: bool = False) -> None:
        status = self._status
        if at_once or status.clock() > self._written_at + _EVERY or status.phase != self._phase:
            self._written_at, self._phase = status.clock(), status.phase
            self._write()

    def _write(self) -> None:
        status = self._status
        if status.folder is None or not status.folder.is_held:
            return
        content = {
            **{name: getattr(status, name) for name in ("phase", "hang", "allocation")},
            "bars": [dataclasses.astuple(bar) for bar in status.bars.values()],
            "ranks": list(map(_of_rank, status.ranks)),
        }
        with contextlib.suppress(OSError):  # the recorder says so
            (early := status.folder.path / f"{PROGRESS}-new").write_text(json.dumps(content))
            os.replace(early, status.folder.path / PROGRESS)


def _of_rank(view: RankStatus) -> dict[str, Any]:
    if (beat := view.heartbeat) is None:
        return {"state": view.state}
    counts = {name: getattr(beat, name) for name in ("iterations", "draws", "collectives", "starting", "waits_in")}
    stack = [[place.file, place.line, place.function] for place in view.stack]
    return {"state": view.state, "counts": counts, "usage": dataclasses.astuple(beat.usage), "stack": stack}


class ProgressReader:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._last: dict[str, Any] = {}

    def read(self, waits_for: str) -> None:
        """`waits_for` is the reason why the run's own process says nothing now, if there is one."""
        status = self._status
        assert status.folder is not None
        content = files.read_json(status.folder.path / PROGRESS)
        with contextlib.suppress(KeyError, TypeError, ValueError):  # another nbddp wrote it
            if content and content != self._last:
                self._last = content
                self._take(content)
        status.set_hang(waits_for or content.get("hang"))
        if waits_for:
            status.set_allocation("")

    def _take(self, content: dict[str, Any]) -> None:
        status = self._status
        status.enter(content["phase"])
        status.set_allocation(content["allocation"])
        status.bars = {bar.id: bar for bar in (messages.Bar(*fields) for fields in content["bars"])}
        for view, rank in zip(status.ranks, content["ranks"], strict=True):
            if "counts" in rank:
                usage, stack = messages.Usage(*rank["usage"]), [messages.Place(*each) for each in rank["stack"]]
                view.hear(messages.Heartbeat(usage=usage, stack=stack, handling=None, **rank["counts"]))
            view.state = str(rank["state"])
