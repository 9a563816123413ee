"""What a run leaves in `result/`. Reading runs no code, except for a value in a folder that is this user's alone."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import stat
from pathlib import Path
from typing import Any, BinaryIO

import torch

from nbddp._storage import files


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

    def clear(self) -> None:
        values = (each for each in self.folder.glob("value*.pt") if each.stem.removeprefix("value").isdecimal())
        for path in (self.states, self.error, self.summary, *values):
            path.unlink(missing_ok=True)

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
