"""What each cell that shows a run has put out, as the messages that would bring a page up to date."""

from __future__ import annotations

import json
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

PROMPT = "nbddp_prompt"  # a message with a `prompt` and `password`, or once that is over with its `echo`

_OUTPUTS = ("stream", "display_data", "execute_result", "error")
_MOST_OF_A_CELL, _MOST_OF_ALL = 16 << 20, 64 << 20  # bytes
_OVERHEAD = 200  # bytes of memory that an output takes beside its content
_LEFT_OUT = {"name": "stderr", "text": "[... some of this cell's earlier output is left out ...]\n"}


@dataclass
class _Output:
    kind: str
    content: bytes  # JSON, which is parsed only if a page asks
    display_id: str | None = None

    @property
    def size(self) -> int:
        return len(self.content) + _OVERHEAD


def _display_id(content: bytes) -> str | None:
    if b'"display_id"' not in content:
        return None
    found = (json.loads(content).get("transient") or {}).get("display_id")
    return found if isinstance(found, str) else None


@dataclass
class Transcript:
    """One execution of a cell."""

    cell: str  # the front end's id for it
    header: dict[str, Any]  # of the request to execute it
    source: str
    count: int | None = None  # as in `In [7]`
    is_kept: bool = False  # it shows a run
    is_busy: bool = True
    changed: float = field(default_factory=time.time)
    size: int = 0
    _outputs: list[_Output] = field(default_factory=list)
    _displays: dict[str, list[_Output]] = field(default_factory=dict)
    _prompt: dict[str, Any] | None = None
    _clears_next: bool = False
    _is_cut: bool = False

    def hear(self, kind: str, content: bytes) -> None:
        """Take one of this execution's messages, as a notebook would."""
        if kind in _OUTPUTS:
            self._add(_Output(kind, content, _display_id(content) if kind == "display_data" else None))
        elif kind == "clear_output":
            self._clears_next = bool(json.loads(content).get("wait"))
            if not self._clears_next:
                self._clear()
        elif kind == PROMPT:
            said = json.loads(content)
            self._prompt = None if "echo" in said else said
            if "echo" in said:
                self._add(_Output("stream", json.dumps({"name": "stdout", "text": said["echo"]}).encode()))
        elif kind == "status" and json.loads(content).get("execution_state") == "idle":
            self.is_busy, self._prompt = False, None
        else:
            return
        self.changed = time.time()

    def update(self, display_id: str, content: bytes) -> None:
        for output in self._displays.get(display_id, ()):
            self.size += len(content) - len(output.content)
            output.content, self.changed = content, time.time()

    def _clear(self) -> None:
        self._outputs, self._displays, self.size, self._is_cut = [], {}, 0, False

    def _add(self, output: _Output) -> None:
        if self._clears_next:
            self._clears_next = False
            self._clear()
        self._append(output)
        if self.size > _MOST_OF_A_CELL:
            self._cut()

    def _append(self, output: _Output) -> None:
        self._outputs.append(output)
        self.size += output.size
        if output.display_id is not None:
            self._displays.setdefault(output.display_id, []).append(output)

    def _cut(self) -> None:
        """Drop the oldest outputs until half of the room is free. Displays that may be updated go last."""
        excess, dropped = self.size - _MOST_OF_A_CELL // 2, set()
        for output in sorted(self._outputs, key=lambda each: (b"nbddp-" in each.content, each.display_id is not None)):
            if excess <= 0:
                break
            excess -= output.size
            dropped.add(id(output))
        left = [output for output in self._outputs if id(output) not in dropped]
        self._clear()
        self._is_cut = True
        for output in left:
            self._append(output)

    def replay(self) -> dict[str, Any]:
        """What a page needs to show the cell as it is now, and to follow its later messages."""
        messages: list[tuple[str, dict[str, Any]]] = [("stream", _LEFT_OUT)] if self._is_cut else []
        for output in self._outputs:
            messages.append((output.kind, json.loads(output.content)))
        if self._clears_next:
            messages.append(("clear_output", {"wait": True}))
        if self._prompt is not None:
            messages.append((PROMPT, self._prompt))
        about = {"cell": self.cell, "header": self.header, "source": self.source, "count": self.count}
        return {**about, "busy": self.is_busy, "messages": messages}


class Transcripts:
    """Those of the cells that are running, and of each cell whose latest execution shows a run."""

    def __init__(self) -> None:
        self._by_request: dict[str, Transcript] = {}  # oldest first

    def begin(self, transcript: Transcript) -> None:
        if transcript.header["msg_id"] not in self._by_request:  # a magic may run a cell within a cell
            self._by_request = {key: each for key, each in self._by_request.items() if each.cell != transcript.cell}
            self._by_request[transcript.header["msg_id"]] = transcript

    def keep(self, request: str, count: int | None) -> Transcript | None:
        """Keep an execution beyond its end. Gives it the first time."""
        if (transcript := self._by_request.get(request)) is None or transcript.is_kept:
            return None
        transcript.is_kept, transcript.count = True, count
        return transcript

    def hear(self, request: str | None, kind: str, content: bytes) -> None:
        """Take a message that the kernel has published, for the request with that id."""
        if kind == "update_display_data":
            if (display_id := _display_id(content)) is not None:
                for each in self._by_request.values():  # any cell may update a display
                    each.update(display_id, content)
        elif request is not None and (transcript := self._by_request.get(request)) is not None:
            transcript.hear(kind, content)
            if kind == "status" and not transcript.is_busy:
                self._tidy()

    def _tidy(self) -> None:
        room, staying = _MOST_OF_ALL, set()
        for key, each in sorted(self._by_request.items(), key=lambda pair: -pair[1].changed):
            if each.is_busy or (each.is_kept and each.size <= room):
                room -= each.size
                staying.add(key)
        self._by_request = {key: each for key, each in self._by_request.items() if key in staying}

    def wanted(self, since: float | None, cells: Collection[str]) -> list[Transcript]:
        """Those of these cells and, unless `since` is None, all that are running or have changed after that time."""
        return [
            each
            for each in self._by_request.values()
            if each.is_kept and (each.cell in cells or (since is not None and (each.is_busy or each.changed > since)))
        ]

    def busy(self) -> list[Transcript]:
        return [each for each in self._by_request.values() if each.is_busy and each.is_kept]
