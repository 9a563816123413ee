"""What the ranks print, on its way to the cell. A browser gets the head and the tail of a flood."""

from __future__ import annotations

import sys
from collections import deque

from nbddp._notebook import shell
from nbddp._run.previews import cut

_HEAD_LINES, _HEAD_SIZE = 1000, 100_000
_TAIL_LINES, _TAIL_SIZE = 50, 10_000


class Console:
    def __init__(self, cell: shell.Cell, *, bounded: bool) -> None:
        self._cell = cell
        self._bounded = bounded
        self._lines_left, self._size_left = _HEAD_LINES, _HEAD_SIZE
        self._tail: deque[tuple[str, str]] = deque(maxlen=_TAIL_LINES)  # stream and line
        self._unflushed: set[str] = set()
        self._held_back = 0  # characters
        self.lines_held_back = 0
        self._holds_all_back = False

    def hold_all_back(self) -> None:
        """From now on only `latest` has what is written."""
        self._holds_all_back = True

    def write(self, stream: str, text: str) -> None:
        if self._holds_all_back:
            return self._hold_back(stream, text)
        if self._bounded:
            text, rest = self._split(text)
            if rest:
                self._hold_back(stream, rest)
        if text:
            self.print(stream, text)

    def print(self, stream: str, text: str) -> None:
        """Past the bounds, for nbddp's own notes."""
        self._unflushed.add(stream)
        self._cell.write(stream, text)

    def _split(self, text: str) -> tuple[str, str]:
        head = "" if self._held_back else text[: self._size_left]
        if head.count("\n") >= self._lines_left:
            head = head[: len(head) - len(head.split("\n", self._lines_left)[-1])]
        self._lines_left -= head.count("\n")
        self._size_left -= len(head)
        return head, text[len(head) :]

    def _hold_back(self, stream: str, text: str) -> None:
        self._held_back += len(text)
        self.lines_held_back += text.count("\n")
        text = text[-_TAIL_SIZE:]
        if self._tail and self._tail[-1][0] == stream and not self._tail[-1][1].endswith("\n"):
            text = (self._tail.pop()[1] + text)[-_TAIL_SIZE:]
        self._tail.extend((stream, line) for line in text.splitlines(keepends=True)[-_TAIL_LINES:])
        while sum(len(line) for _, line in self._tail) > _TAIL_SIZE:
            self._tail.popleft()

    def latest(self, count: int) -> list[str]:
        """The last lines of those that are held back."""
        return [cut(line.rstrip(), 200) for _, line in list(self._tail)[-count:]]

    def close(self) -> None:
        if self._holds_all_back:
            return self.flush()
        if self._held_back > sum(len(line) for _, line in self._tail):
            lines = self.lines_held_back - sum(line.endswith("\n") for _, line in self._tail)
            what = f"{lines:,} line{'s' if lines > 1 else ''}" if lines else "text"
            self.print("stdout", f"\n[... {what} left out; nbddp.last_run().output() has everything ...]\n\n")
        while self._tail:
            self.print(*self._tail.popleft())
        self._held_back = self.lines_held_back = 0
        self.flush()

    def flush(self) -> None:
        while self._unflushed:  # in a kernel each takes a millisecond
            getattr(sys, self._unflushed.pop()).flush()
