"""Keeps a sweep's folder as a run's is kept: it is followed when it is moved, and made again when it is deleted."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from nbddp._storage import checkpoint_files
from nbddp._storage.folder import RunFolder, SweepFolder


class SweepRecorder:
    """Any thread may call."""

    def __init__(self, folder: SweepFolder, facts: dict[str, Any], cwd: str) -> None:
        self.was_deleted = False
        self._folder, self._facts, self._cwd = folder, facts, cwd
        self._news: dict[str, Any] = {"notes": [], "moves": 0}  # the facts that change
        self._lock = threading.RLock()

    def news(self) -> tuple[str, dict[str, Any]]:
        """Where the folder is now, and the facts that have changed."""
        with self._lock:
            self._follow_move()
            return str(self._folder.path), dict(self._news)

    def stops_asked(self) -> int:
        return self._folder.stops_asked(self._facts["id"])

    def trial_folder(self, index: int) -> RunFolder:
        return RunFolder(self.folder().path / self._facts["trials"][index]["folder"])

    def folder(self) -> SweepFolder:
        """The sweep's folder. If it was deleted it is made again, under a new name if another has taken its own."""
        with self._lock:
            self._follow_move()
            lost = self._folder
            if not lost.is_gone() and lost.info_file.exists():
                return lost
            folder = SweepFolder(lost.path) if lost.is_gone() else lost
            if folder is not lost:
                if not _try_to_take(folder):
                    folder = SweepFolder.new(self._cwd, self._facts["title"])
                    folder.acquire()
                lost.close()
            self.was_deleted = True
            self._go_on_in(folder, f"{lost.path} was deleted during the sweep, which goes on in {folder.path}.")
            self._facts = {**self._facts, "trials": [{**each, "kept": False} for each in self._facts["trials"]]}
            self._facts["others"] = []
            folder.reserve(self._facts)
            folder.write_info({**self._facts, **self._news})
            return folder

    def _follow_move(self) -> None:
        if self._folder.is_gone() and (moved := self._folder.moved()) is not None:
            self._go_on_in(moved, f"The sweep's folder was moved, and the sweep goes on in {moved.path}.")

    def _go_on_in(self, folder: SweepFolder, note: str) -> None:
        self._folder = folder
        self._news = {"notes": [*self._news["notes"][-9:], note], "moves": self._news["moves"] + 1}

    def close(self, ending: dict[str, Any]) -> None:
        """Write how the sweep has ended, and let go of its folder."""
        with self._lock:
            with contextlib.suppress(OSError):  # only now, when no trial is about to refer to one
                checkpoint_files.remove_unused_pieces(path := self.folder().path, path.glob("*/"))
            with contextlib.suppress(OSError):  # its watchers are still told
                self.folder().write_ending({**self._facts, **self._news, **ending})
            self._news = {**self._news, **ending}
            self._folder.close()


def _try_to_take(folder: SweepFolder) -> bool:
    """Say whether the folder was empty or missing, and is now held."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # it has other files, or is in use
        if folder.info() is None:
            folder.acquire()
            if folder.info() is None:
                return True
    folder.close()
    return False
