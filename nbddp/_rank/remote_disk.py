"""A rank's disk: its own where that has the path, and else the notebook's, through the supervisor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._storage.disk import Disk
from nbddp._transfer.memory.segment import Segment

_AT_ONCE = 4 << 20  # bytes in one message
_NOT_HERE = (FileNotFoundError, PermissionError)  # over SSH the ranks may be another user's


class RemoteDisk(Disk):
    def __init__(self, link: Link) -> None:
        self._link = link

    def _ask(self, method: str, path: str, *arguments: Any, segment: Segment | None = None) -> Any:
        if (answer := self._link.ask(messages.UseDisk(method, path, arguments), segment, after_the_job=True)) is None:
            raise FileNotFoundError(f"{path} is missing, or this process has no access to it.")
        return answer

    def _either(self, method: str, path: str, *arguments: Any) -> Any:
        with contextlib.suppress(*_NOT_HERE):
            return getattr(super(), method)(path, *arguments)
        return self._ask(method, path, *arguments)[0]

    def stamp(self, path: str) -> tuple[int, int]:
        return self._either("stamp", path)  # type: ignore[no-any-return]

    def names(self, path: str) -> list[str] | None:
        return self._either("names", path)  # type: ignore[no-any-return]

    def checksum(self, path: str, start: int, length: int) -> str:
        return self._either("checksum", path, start, length)  # type: ignore[no-any-return]

    def sync(self, path: str) -> None:
        self._either("sync", path)

    def move(self, path: str, target: str) -> None:
        self._either("move", path, target)

    def remove(self, path: str) -> None:
        self._either("remove", path)

    def read(self, path: str, start: int, length: int) -> bytearray:
        with contextlib.suppress(*_NOT_HERE):
            return super().read(path, start, length)
        data = bytearray(length)
        for at in range(0, length, _AT_ONCE):
            with self._ask("read", path, start + at, min(_AT_ONCE, length - at))[1] as segment:
                segment.read_into(0, memoryview(data)[at : at + _AT_ONCE])
        return data

    @contextlib.contextmanager
    def here(self, path: str) -> Iterator[str]:
        with contextlib.ExitStack() as opened:
            try:
                found = opened.enter_context(super().here(path))
            except _NOT_HERE:
                found = f"/dev/fd/{opened.enter_context(self._ask('here', path)[1]).fd}"
            yield found

    def append(self, path: str, data: bytes | memoryview) -> None:
        with contextlib.suppress(*_NOT_HERE):
            return super().append(path, data)
        for at in range(0, len(data), _AT_ONCE):
            with Segment() as segment:
                segment.write(0, [memoryview(data)[at : at + _AT_ONCE]])  # with no length, it is not padded
                self._ask("append", path, segment=segment)
