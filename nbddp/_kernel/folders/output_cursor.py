"""Finds what a watched run has printed since the last look, whether that came over its socket or from its log."""

from __future__ import annotations

from nbddp._run.status import Status


class OutputCursor:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._texts_read = self._characters_read = 0

    def advance(self, status: Status) -> str:
        """Rank 0's new text. A watcher that changes between the two sources gets all of it again, in a new list."""
        texts = status.output.get(0, [])
        is_same = texts is self._texts
        new = "".join(texts[self._texts_read :]) if is_same else "".join(texts)[self._characters_read :]
        self._texts, self._texts_read = texts, len(texts)
        self._characters_read += len(new)
        return new
