"""A run's `last.pt` and `best.pt`."""

from __future__ import annotations

import contextlib
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from nbddp._storage import files

FORMAT = 1
OWN_KEY = "_nbddp"  # in a checkpoint, beside the user's keys
NAMES = ("last.pt", "best.pt", "before-resume.pt")


class Standing(NamedTuple):
    """What a new checkpoint is measured against."""

    saves: int
    best_score: float | None
    mode: str | None


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ValueError(
            f"{path} has format version {version}, and this nbddp reads up to {FORMAT}. Upgrade nbddp to open it."
        )


def load(path: Path | str, name: Path | None = None, *, thoroughly: bool = False) -> dict[str, Any]:
    """Tensors are mapped and not read, unless the check is to be thorough. `name` is for messages."""
    name = name or Path(path)
    try:
        if thoroughly:
            with zipfile.ZipFile(path) as archive:
                if (broken := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"the checksum of {broken} is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, PermissionError):
        raise
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        other = name.with_name("best.pt" if name.name == "last.pt" else "last.pt")
        way_out = f"go on from resume={str(other)!r} in another run_dir" if other.exists() else "start a new run"
        raise ValueError(
            f"{name} is truncated or damaged ({str(error).splitlines()[0][:100]}). Nothing was changed. Put back a "
            f"good copy, or {way_out}."
        ) from None
    if not isinstance(content, dict) or not isinstance(content.get(OWN_KEY), dict):
        raise ValueError(f"{name} was not written by nbddp.save. Load it with torch.load in the function.")
    check_format(content[OWN_KEY].get("format"), name)
    return content


def facts(path: Path) -> dict[str, Any] | None:
    """nbddp's own part of a checkpoint, if the file is there."""
    return load(path)[OWN_KEY] if path.exists() else None


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.best, self.before_resume = (folder / name for name in NAMES)

    def standing(self) -> Standing:
        last, best = facts(self.last), facts(self.best)
        return Standing(0 if last is None else last["save"], *((best["score"], best["mode"]) if best else (None, None)))

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.atomically(self.last) as file:
            write(file)
        if is_best:
            files.link(self.last, self.best)

    def fetch(self, which: str) -> dict[str, Any] | None:
        path = self.folder / f"{which}.pt"
        return load(path) if path.exists() else None

    def check(self) -> None:
        """Before a resume. It also finishes a save that was killed between its two files."""
        last = load(self.last, thoroughly=True)[OWN_KEY] if self.last.exists() else None
        if last is not None and last["is_best"]:
            if not (self.best.exists() and self.best.samefile(self.last)):
                files.link(self.last, self.best)
        else:
            facts(self.best)

    def take_over(self, source: Path) -> None:
        """Begin with another run's checkpoint, and with the best one up to there."""
        own, best = load(source)[OWN_KEY], source.with_name("best.pt")
        self.folder.mkdir(exist_ok=True)
        with contextlib.suppress(ValueError):  # a damaged best.pt may be the very reason for this
            if (of_best := facts(best)) is not None and of_best["save"] <= own["save"]:
                files.link(best, self.best)
        files.link(source, self.last)
        self.check()
