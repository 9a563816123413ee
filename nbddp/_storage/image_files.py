"""A run folder's PNG files, and `images.jsonl`, which lists them.

As with the metrics, the list is only ever appended to: a resume marks what it replaces and deletes nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import zlib
from array import array
from pathlib import Path
from typing import Any

_LIST, _FOLDER = "images.jsonl", "images"
_FILE = re.compile(r"-?\d+-[0-9a-f]{8}\.png")
_reading = threading.Lock()


def file_of(name: str, step: int, token: int) -> str:
    """The token keeps apart the images of one step, and those of a run that takes the folder later."""
    plain = re.sub(r"[^a-z0-9_]+", "_", name.lower())[:60]
    folder = name if plain == name else f"{plain}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
    return f"{_FOLDER}/{folder}/{step:06}-{token:08x}.png"


def clear(run_dir: Path) -> None:
    """Remove the files that nbddp wrote, and no others."""
    own = [path for path in (run_dir / _FOLDER).glob("*/*.png") if _FILE.fullmatch(path.name)]
    for path in (*own, run_dir / _LIST):
        path.unlink(missing_ok=True)
    for folder in (*{path.parent for path in own}, run_dir / _FOLDER) if own else ():
        with contextlib.suppress(OSError):
            folder.rmdir()


class Rows:
    """One name's images in the order of logging, in columns: each takes 24 bytes."""

    def __init__(self) -> None:
        self.steps, self.tokens, self.times, self.attempts = array("q"), array("I"), array("d"), array("I")

    def add(self, step: int, token: int, when: float, attempt: int) -> None:
        self.steps.append(step)
        self.tokens.append(token)
        self.times.append(when)
        self.attempts.append(attempt)  # last, since another thread may be reading

    def latest(self) -> tuple[int, int]:
        at = len(self.attempts) - 1
        return self.steps[at], self.tokens[at]

    def valid(self) -> list[tuple[int, int]]:
        """Steps and tokens, by step. A later attempt replaces what an earlier one logged at the same step."""
        rows = list(zip(self.steps, self.tokens, self.attempts, strict=False))
        newest = {step: attempt for step, _, attempt in rows}
        return sorted((row[:2] for row in rows if row[2] == newest[row[0]]), key=lambda row: row[0])

    def up_to(self, time: float, current: int) -> Rows:
        kept = Rows()
        for step, token, when, attempt in zip(self.steps, self.tokens, self.times, self.attempts, strict=True):
            if when <= time or attempt == current:
                kept.add(step, token, when, attempt)
        return kept


class Listing:
    """What a folder's list says."""

    def __init__(self) -> None:
        self.run_dir = Path()
        self.by_name: dict[str, Rows] = {}
        self._first_line = b""  # by which another run's list is told from this one
        self._offset = self._attempt = 0

    def read(self, run_dir: Path, *, skip: bool = False) -> None:
        """The lines that are new since the last call. `skip` passes over them."""
        with _reading, contextlib.suppress(OSError), open(run_dir / _LIST, "rb") as file:
            if (first := file.readline()) != self._first_line:
                self.by_name, self._first_line, self._offset = {}, first, 0
            self.run_dir = run_dir
            self._offset = file.seek(0, os.SEEK_END) if skip else file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError, OverflowError, RecursionError):
                    self._take(json.loads(line))

    def _take(self, line: Any) -> None:
        """A line's own `file` is not trusted to lie inside the folder."""
        match line:
            case {"event": "start"}:
                self._attempt += 1
            case {"event": "rewind", "time": int(time) | float(time)}:
                kept = {name: rows.up_to(time, self._attempt) for name, rows in self.by_name.items()}
                self.by_name = {name: rows for name, rows in kept.items() if rows.steps}
            case {"name": str(name), "step": int(step), "file": str(file), "time": float(when)} if abs(step) < 2**63:
                if (token := int(file[-12:-4], 16)) >= 0 and file == file_of(name, step, token):
                    rows = self.by_name.get(name) or Rows()
                    rows.add(step, token, when, self._attempt)
                    self.by_name[name] = rows


class Writer:
    """One attempt's. It counts the steps, so that a resumed run needs no count in its checkpoint."""

    def __init__(self, *, goes_on: bool = False) -> None:
        """With `goes_on`, the steps count on from the images that the folder has."""
        self._next_steps: dict[str, int] | None = None if goes_on else {}
        self._started_in: Path | None = None

    def add(self, run_dir: Path, name: str, step: int | None, png: bytes, when: float) -> tuple[int, Path]:
        if self._next_steps is None:
            (listing := Listing()).read(run_dir)
            self._next_steps = {each: rows.latest()[0] + 1 for each, rows in listing.by_name.items()}
        step = self._next_steps.get(name, 0) if step is None else step
        self._next_steps[name] = step + 1
        path = run_dir / (file := file_of(name, step, int.from_bytes(os.urandom(4))))
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(png)
            self._append(run_dir, {"name": name, "step": step, "file": file, "time": when})
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return step, path

    def rewind(self, run_dir: Path, time: float) -> None:
        """What earlier attempts logged after this time is void."""
        if (run_dir / _LIST).exists():
            self._append(run_dir, {"event": "rewind", "time": time})
            self._next_steps = None

    def _append(self, run_dir: Path, line: dict[str, Any]) -> None:
        with open(run_dir / _LIST, "a+b") as file:
            size = file.tell()
            is_new = self._started_in != run_dir or not size
            lines = [{"event": "start", "id": os.urandom(8).hex()}, line] if is_new else [line]
            is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if is_cut else b"") + "".join(f"{json.dumps(each)}\n" for each in lines).encode())
        self._started_in = run_dir
