"""A run's `last.pt` and `best.pt`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from nbddp._storage import files, shard_folders, stored_tensors

FORMAT = 1
WITH_PIECES = 2  # the format of a `.pt` file that names tensors in other files
OWN_KEY = "_nbddp"  # in a checkpoint, beside the user's keys


class Standing(NamedTuple):
    """What a new checkpoint is measured against."""

    saves: int
    best_score: float | None
    mode: str | None


class NotOurs(ValueError):
    """The file is torch's, but nbddp did not write it."""


def check_format(version: Any, path: Path, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this nbddp reads up to {newest}. Upgrade nbddp to open it."
        )


@functools.lru_cache(8)
def _verify(path: str, *_: int) -> None:
    """The other arguments tell versions of the file apart, so that each is read once."""
    with zipfile.ZipFile(path) as archive:
        if (broken := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"the checksum of {broken} is wrong")


def load(
    path: Path | str, name: Path | None = None, *, thoroughly: bool = False, checks_pieces: bool = True
) -> dict[str, Any]:
    """Tensors are mapped and not read, unless the check is to be thorough. Those in other files are StoredTensors.

    name: the file's own path, if `path` is that of a descriptor.
    checks_pieces: without it, each piece is checked only as it is read.
    """
    name = name or Path(path)
    with _reporting_damage(name):
        if thoroughly:
            status = os.stat(path)
            _verify(os.fspath(path), status.st_ino, status.st_size, status.st_ctime_ns)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(content, dict) or not isinstance(content.get(OWN_KEY), dict):
        raise NotOurs(f"{name} was not written by nbddp.save. Load it with torch.load in the function.")
    check_format(content[OWN_KEY].get("format"), name, WITH_PIECES)
    if content[OWN_KEY]["format"] < WITH_PIECES:
        return content
    home = name.parent.parent if re.fullmatch(r"before-resume(-\d+)?", name.parent.name) else name.parent
    # Only a copy that a live run sends says where its pieces are.
    root = stored_tensors.Root(str(content[OWN_KEY].get("root", home) if str(path).startswith("/dev/fd/") else home))
    with _reporting_damage(name):
        content = {key: stored_tensors.decode(each, root) for key, each in content.items()}
        if checks_pieces:
            shard_folders.check(content, thoroughly=thoroughly)
    return content


@contextlib.contextmanager
def _reporting_damage(name: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
        other = name.with_name("best.pt" if name.name == "last.pt" else "last.pt")
        way_out = f"go on from resume={str(other)!r} in another run_dir" if other.exists() else "start a new run"
        raise ValueError(
            f"{name} is truncated or damaged ({str(error).splitlines()[0][:100]}). Nothing was changed. Put back a "
            f"good copy, or {way_out}."
        ) from None


def save(content: dict[str, Any], file: BinaryIO) -> None:
    """The pieces of its StoredTensors must be on disk already."""
    encoded = {name: stored_tensors.encode(each) for name, each in content.items() if name != OWN_KEY}
    version = WITH_PIECES if any(map(stored_tensors.is_encoded, encoded.values())) else FORMAT
    try:
        torch.save({**encoded, OWN_KEY: {**content[OWN_KEY], "format": version}}, file)
    except RuntimeError as error:  # torch hides a full disk behind an error of its own
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def hold_pieces(content: dict[str, Any]) -> dict[str, Any]:
    """For a reader that may take its time, while the run goes on and replaces them."""
    for root, piece in stored_tensors.pieces_in(content):
        root.hold(piece.file)
    return content


def remove_unused_pieces(run: Path, others: Iterable[Path] = ()) -> None:
    """Remove those in this folder that no `.pt` file of the run names, nor one of the `others`."""
    if not (candidates := shard_folders.in_folders([run, run / "checkpoints", run / "result"])):
        return
    contents, folders = [], [run, *others]
    for pattern in ("checkpoints/*.pt", "result/states.pt", "result/*/states.pt"):
        for path in (path for folder in folders for path in folder.glob(pattern)):
            try:
                contents.append(load(path, checks_pieces=False))
            except NotOurs:
                continue
            except (OSError, ValueError):
                return  # it may name any of them
    shard_folders.remove_unnamed(candidates, contents)


def facts(path: Path) -> dict[str, Any] | None:
    """nbddp's own part of a checkpoint, if the file is there."""
    return load(path, checks_pieces=False)[OWN_KEY] if path.exists() else None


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
        remove_unused_pieces(self.folder.parent)

    def fetch(self, which: str, *, checks_pieces: bool = True) -> dict[str, Any] | None:
        path = self.folder / f"{which}.pt"
        return load(path, thoroughly=True, checks_pieces=checks_pieces) if path.exists() else None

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
        content, best = load(source), source.with_name("best.pt")
        self.folder.mkdir(exist_ok=True)
        shard_folders.copy_pieces(content, self.folder)
        files.copy(source, self.last)
        with contextlib.suppress(ValueError):  # a damaged best.pt may be the very reason for this
            if best.exists() and (earlier := load(best, thoroughly=True))[OWN_KEY]["save"] <= content[OWN_KEY]["save"]:
                shard_folders.copy_pieces(earlier, self.folder)
                files.copy(best, self.best)
