"""Makes the folders that ranks write large tensors to, and works the disk for those whose nodes do not see it."""

from __future__ import annotations

import os
from collections.abc import Callable

from nbddp._protocol import messages
from nbddp._storage import disk, shard_folders
from nbddp._storage.folder import RunFolder
from nbddp._storage.scratch import Scratch
from nbddp._storage.shard_folders import Place
from nbddp._transfer.memory.segment import Segment

_AT_ONCE = 1 << 20  # bytes, so that the kernel does not grow


class FileService:
    """It is given the run's folder at each call, since a cycle with the recorder would keep scratch folders on disk."""

    def __init__(self, cwd: str) -> None:
        self.cwd, self.ranks_are_here = cwd, True
        self._scratch: list[Scratch] = []  # the latest, until whoever reads them holds them

    def place(self, kind: str, find_folder: Callable[[], RunFolder]) -> Place:
        """`kind` is "scratch", or a folder in the run's."""
        if kind != "scratch":
            folder = find_folder()
            return shard_folders.in_a_run(folder.path, kind, is_a_trial="sweep" in (folder.info() or {}))
        self._scratch = [*self._scratch[-1:], Scratch(self.cwd)]
        return shard_folders.new(self._scratch[-1].path)

    def answer(
        self,
        request: messages.FileRequest,
        segment: Segment | None,
        send: Callable[..., None],
        find_folder: Callable[[], RunFolder],
    ) -> None:
        if isinstance(request, messages.AskPlace) and request.kind == "export":
            folder = request.as_the_rank_sees_it if self.ranks_are_here else os.path.join(self.cwd, request.folder)
            return send(messages.Answer(tuple(shard_folders.for_export(folder))))
        if isinstance(request, messages.AskPlace):
            return send(messages.Answer(tuple(self.place(request.kind, find_folder))))
        path = os.path.join(self.cwd, request.path)
        if request.method == "append":
            assert segment is not None
            for start in range(0, segment.size, _AT_ONCE):
                disk.current.append(path, memoryview(segment.read((start, min(_AT_ONCE, segment.size - start)))))
            send(messages.Answer(()))
        elif request.method == "read":
            start, length = request.arguments
            with Segment() as answer:
                starts = range(start, start + length, _AT_ONCE)
                answer.write(length, (disk.current.read(path, at, min(_AT_ONCE, start + length - at)) for at in starts))  # type: ignore[misc]
                send(messages.Answer(()), answer.fd)
        elif request.method == "here":
            with open(path, "rb") as file:
                send(messages.Answer(()), file.fileno())
        else:
            send(messages.Answer((getattr(disk.current, request.method)(path, *request.arguments),)))
