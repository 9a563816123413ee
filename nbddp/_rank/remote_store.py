"""The run's checkpoints, as a rank reaches them: through the kernel, whose disk the rank may not see."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._storage import checkpoint_files
from nbddp._storage.shard_folders import Place
from nbddp._transfer.memory.segment import Segment


class RemoteStore:
    def __init__(self, link: Link) -> None:
        self._link = link

    def standing(self) -> checkpoint_files.Standing:
        return checkpoint_files.Standing(*self._link.ask(messages.AskStanding()))

    def place(self, kind: str, folder: str = "") -> Place | None:
        answer = self._link.ask(messages.AskPlace(kind, folder, os.path.abspath(folder)), after_the_job=True)
        return None if answer is None else Place(*answer)

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None:
        with Segment() as segment:
            with open(segment.fd, "wb", closefd=False) as file:
                write(file)
            self._link.ask(messages.Store(is_best), segment)

    def fetch(self, which: str) -> dict[str, Any] | None:
        if (found := self._link.ask(messages.Fetch(which))) is None:
            return None
        with found[1] as file:
            return checkpoint_files.load(f"/dev/fd/{file.fd}", Path(found[0]), checks_pieces=False)

    def flush_metrics(self) -> None:
        self._link.flush()

    def rewind(self, times: dict[int, float]) -> None:
        self._link.send(messages.Rewind(times))

    def note(self, text: str) -> None:
        self._link.send(messages.Note(text))
