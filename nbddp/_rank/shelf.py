"""The run's checkpoints, as a rank reaches them: through the kernel, whose disk the rank may not see."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._storage import checkpoints
from nbddp._transfer.segment import Segment


class KernelsShelf:
    def __init__(self, link: Link) -> None:
        self._link = link

    def standing(self) -> checkpoints.Standing:
        return checkpoints.Standing(*self._link.ask(messages.AskStanding()))

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None:
        with Segment() as segment:
            with open(segment.fd, "wb", closefd=False) as file:
                write(file)
            self._link.ask(messages.Store(is_best), segment)

    def fetch(self, which: str) -> dict[str, Any] | None:
        if (found := self._link.ask(messages.Fetch(which))) is None:
            return None
        with found[1] as file:
            return checkpoints.load(f"/dev/fd/{file.fd}", Path(found[0]))

    def flush_metrics(self) -> None:
        self._link.flush()

    def rewind(self, times: dict[int, float]) -> None:
        self._link.send(messages.Rewind(times))

    def note(self, text: str) -> None:
        self._link.send(messages.Note(text))
