"""What a run leaves in `result/`. Reading runs no code, except for a value in a folder that is this user's alone."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pickle
import stat
from pathlib import Path
from typing import Any, BinaryIO

import torch

from nbddp._storage import files

UNWRITTEN = "could not be written"  # in run.json, in the reason for each part of a result that the disk refused


class ResultFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.states = folder / "states.pt"
        self.error = folder / "error.json"
        self.summary = folder / "summary.json"

    def value(self, rank: int) -> Path:
        return self.folder / f"value{rank}.pt"

    def writing(self, path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
        self.folder.mkdir(0o755, exist_ok=True)
        return files.atomically(path, mode=0o644)

    def write_json(self, path: Path, content: object) -> None:
        with self.writing(path) as file:
            file.write(json.dumps(content).encode())

    def _own_files(self) -> list[Path]:
        values = (each for each in self.folder.glob("value*.pt") if each.stem.removeprefix("value").isdecimal())
        return [each for each in (self.states, self.error, self.summary, *values) if each.exists()]

    def clear(self) -> None:
        for path in self._own_files():
            path.unlink(missing_ok=True)
        for aside in self.folder.glob("before-resume*/"):
            ResultFiles(aside).clear()
            with contextlib.suppress(OSError):
                aside.rmdir()

    def put_aside(self) -> Path:
        """Move the result into a folder that replaces no earlier one."""
        names = ("before-resume" if number == 1 else f"before-resume-{number}" for number in itertools.count(1))
        aside = next(self.folder / name for name in names if not (self.folder / name).exists())
        aside.mkdir(0o755, parents=True)
        for path in self._own_files():
            path.rename(aside / path.name)
        return aside

    def load_value(self, rank: int) -> Any:
        path = self.value(rank)
        with open(path, "rb") as file:
            with contextlib.suppress(pickle.UnpicklingError):
                return torch.load(file, map_location="cpu", weights_only=True)
            _check_ours(self.folder.parent, os.stat(self.folder.parent))
            _check_ours(self.folder, os.stat(self.folder))
            _check_ours(path, os.fstat(file.fileno()))
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=False)


def _check_ours(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.getuid():
        why, remedy = "belongs to another user", "copy the run's folder to one of your own"
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        why, remedy = "can be written by other users", f"run `chmod go-w {path}`"
    else:
        return
    raise PermissionError(f"it needs pickle, which can run any code, and {path} {why}. If you trust it, {remedy}")
