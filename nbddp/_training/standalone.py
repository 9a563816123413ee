"""The run folder of a process that nbddp did not launch: the kernel itself, or a rank under torchrun."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from nbddp._protocol import messages
from nbddp._rank.context import Journal
from nbddp._storage import image_files, records, shard_folders
from nbddp._storage.checkpoint_files import Standing
from nbddp._storage.folder import RunFolder
from nbddp._training import ranks

_FLUSH_EVERY = 1.0


def checkpoint_store() -> LocalStore:
    named = os.environ.get("NBDDP_RUN_DIR")
    return _checkpoint_store_at(os.path.abspath(named) if named else None)


def journal() -> Journal:
    return checkpoint_store().journal


@functools.cache
def _checkpoint_store_at(path: str | None) -> LocalStore:
    return LocalStore(path)


class LocalStore:
    """Under torchrun, all ranks must see the folder."""

    def __init__(self, path: str | None) -> None:
        self.journal = Journal()
        self.folder = None if path is None else RunFolder(path)
        self._images = image_files.Writer()
        self._is_named = path is not None
        self._started = False
        self._flushed = 0.0
        self._pid = os.getpid()
        atexit.register(self._finish)

    def _finish(self) -> None:
        if self._pid == os.getpid() and not hasattr(sys, "last_value"):  # after an error, the device may be stuck
            self.journal.land(wait=True)
        self.flush_metrics()

    def _open(self) -> RunFolder:
        if self.folder is None:
            self.folder = RunFolder.new(os.getcwd(), "run")
            self.note(f"Saving to {os.path.relpath(self.folder.path)}. NBDDP_RUN_DIR names another folder.")
        if self.folder.info() is None:
            title = os.path.basename(sys.argv[0]) if sys.argv else "run"
            self.folder.write_info({"title": title, "status": "stopped", "seed": None, "ranks": ranks.world_size()})
        return self.folder

    def standing(self) -> Standing:
        return self._open().checkpoints.standing()

    def place(self, kind: str, folder: str = "") -> shard_folders.Place:
        if kind == "export":
            return shard_folders.for_export(folder)
        return shard_folders.in_a_run(self._open().path, kind, is_a_trial=False)

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None:
        with contextlib.closing(RunFolder(self._open().path)) as folder:
            folder.acquire()
            folder.checkpoints.store(write, is_best=is_best)

    def fetch(self, which: str) -> dict[str, Any] | None:
        if self.folder is None or self.folder.info() is None:
            return None
        if ranks.is_main() and which == "last":
            self.folder.checkpoints.check()
            self.folder.checkpoints.mend()
        content = self.folder.checkpoints.fetch(which, checks_pieces=ranks.is_main())
        if content is not None and ranks.is_main():
            self.note(f"Restoring {which}.pt of {os.path.relpath(self.folder.path)}.")
        return content

    def after_log(self) -> None:
        if time.monotonic() > self._flushed + _FLUSH_EVERY:
            self.flush_metrics()

    def flush_metrics(self) -> None:
        self._flushed, logged = time.monotonic(), self.journal.take()
        if logged and self._is_named and self._pid == os.getpid():
            self._append(records.values(ranks.rank(), logged))

    def add_image(self, image: messages.Png) -> None:
        if self._is_named and self._pid == os.getpid():
            self._images.add(self._open().path, image.name, image.step, image.data, image.time)

    def rewind(self, times: dict[int, float]) -> None:
        self.flush_metrics()
        if self._is_named and self.folder is not None and ranks.is_main():
            self._images.rewind(self.folder.path, times.get(0, 0.0))
        if self._is_named and self.folder is not None and self.folder.metrics.exists():
            own = [rank for rank in times if rank % ranks.world_size() == ranks.rank()] or [ranks.rank()]
            self._started = True
            self._append(
                records.start(own, ranks.world_size()) + records.rewind({rank: times.get(rank, 0.0) for rank in own})
            )

    def _append(self, text: str) -> None:
        with contextlib.closing(RunFolder(self._open().path)) as folder:
            folder.append(
                folder.metrics, text if self._started else records.start([ranks.rank()], ranks.world_size()) + text
            )
        self._started = True

    def note(self, text: str) -> None:
        print(f"nbddp: {text}", file=sys.stderr)
