"""A run's `last.pt` and `best.pt`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from nbddp._storage import files

FORMAT = 1
OWN_KEY = "_nbddp"  # in a checkpoint, beside the user's keys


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


@functools.lru_cache(8)
def _verify(path: str, *_: int) -> None:
    """The other arguments tell versions of the file apart, so that each is read once."""
    with zipfile.ZipFile(path) as archive:
        if (broken := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"the checksum of {broken} is wrong")


def load(path: Path | str, name: Path | None = None, *, thoroughly: bool = False) -> dict[str, Any]:
    """Tensors are mapped and not read, unless the check is to be thorough. `name` is for messages."""
    name = name or Path(path)
    try:
        if thoroughly:
            status = os.stat(path)
            _verify(os.fspath(path), status.st_ino, status.st_size, status.st_ctime_ns)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, PermissionError):
        raise
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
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


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.best = folder / "last.pt", folder / "best.pt"

    def files(self) -> list[Path]:
        kept = (
            each for each in self.folder.glob("before-resume*.pt") if re.fullmatch(r"before-resume(-\d+)?", each.stem)
        )
        return [self.last, self.best, *kept]

    def keep_aside(self) -> Path:
        """A copy of `last` that replaces no earlier one."""
        names = ("before-resume.pt" if number == 1 else f"before-resume-{number}.pt" for number in itertools.count(1))
        kept = next(self.folder / name for name in names if not (self.folder / name).exists())
        files.copy(self.last, kept)
        return kept

    def standing(self) -> Standing:
        last, best = facts(self.last), facts(self.best)
        return Standing(0 if last is None else last["save"], *((best["score"], best["mode"]) if best else (None, None)))

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.atomically(self.last) as file:
            write(file)
        if is_best:
            files.copy(self.last, self.best)

    def fetch(self, which: str) -> dict[str, Any] | None:
        path = self.folder / f"{which}.pt"
        return load(path, thoroughly=True) if path.exists() else None

    def check(self) -> None:
        """Before a resume. Raises if one must not begin."""
        if self.best.exists() and not self.last.exists():
            raise FileNotFoundError(
                f"{self.folder} has best.pt but no last.pt, so a resume would start from nothing. To go on from the "
                "best, copy best.pt to last.pt. To start over, use overwrite=True or another folder."
            )
        if self.last.exists() and not load(self.last, thoroughly=True)[OWN_KEY]["is_best"]:
            self.fetch("best")

    def mend(self) -> None:
        """After `check`. Finishes a save that was killed between its two files, and parts files that are one."""
        if (last := facts(self.last)) is not None and last["is_best"]:
            best = None
            with contextlib.suppress(ValueError):  # it is damaged, and here is a good copy
                best = (self.fetch("best") or {}).get(OWN_KEY)
            sign = 1 if last["mode"] == "min" else -1
            if best is None or sign * last["score"] < sign * best["score"]:
                files.copy(self.last, self.best)
        for path in (self.best, self.last):
            if path.exists() and path.stat().st_nlink > 1:  # earlier releases made hard links
                files.copy(path, path)

    def take_over(self, source: Path) -> None:
        """Begin with another run's checkpoint, and with the best one up to there."""
        own, best = load(source)[OWN_KEY], source.with_name("best.pt")
        self.folder.mkdir(exist_ok=True)
        files.copy(source, self.last)
        with contextlib.suppress(ValueError):  # a damaged best.pt may be the very reason for this
            if best.exists() and load(best, thoroughly=True)[OWN_KEY]["save"] <= own["save"]:
                files.copy(best, self.best)
