"""The folders in which a run keeps the pieces of large tensors: making, checking, copying and removing them.

A folder of pieces counts only once a `.pt` file names it, and renaming that file into place is what commits it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from nbddp._storage import disk, files, stored_tensors
from nbddp._storage.stored_tensors import POOL, SHARDS

LEAST_FROZEN = 1 << 20  # bytes of a model's frozen weights, from which the trials of a sweep share them
_LEAST_FROZEN_IN_A_RUN = 256 << 20  # below this, a checkpoint that torch alone can load is worth more


class Place(NamedTuple):
    """Where the ranks are to write."""

    root: str
    folder: str  # in the root. It is new, and has a name that no other has.
    pool: str | None = None  # for frozen weights. A place without one need not survive a crash.
    least_frozen: int = 0

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.folder)


def new(root: Path | str, prefix: str = SHARDS) -> Place:
    place = Place(os.path.abspath(root), f"{prefix}{uuid.uuid4().hex}")
    os.makedirs(place.path, 0o755)
    return place


def in_a_run(run: Path, inner: str, *, is_a_trial: bool) -> Place:
    """`inner` is "checkpoints" or "result"."""
    (run / inner).mkdir(0o755, exist_ok=True)
    if is_a_trial and (run.parent / "sweep.json").exists():
        return new(run / inner)._replace(pool=str(run.parent / POOL), least_frozen=LEAST_FROZEN)
    (run / "checkpoints").mkdir(exist_ok=True)
    return new(run / inner)._replace(pool=str(run / "checkpoints" / POOL), least_frozen=_LEAST_FROZEN_IN_A_RUN)


def for_export(folder: str) -> Place:
    """A hidden folder inside the user's, from which finished files are moved up."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file. save_weights needs a folder, which may be new.")
    return new(folder, files.UNFINISHED)


def check(content: Any, *, thoroughly: bool) -> None:
    """Raise unless each piece is there and, if the check is thorough, has its checksum."""
    for root, piece in stored_tensors.pieces_in(content):
        path = root.find(piece.file)
        if not os.path.exists(path) or os.stat(path).st_size < piece.start + piece.length:
            raise ValueError(f"{piece.file} is missing or too short")
        if thoroughly and disk.current.checksum(path, piece.start, piece.length) != piece.checksum:
            raise ValueError(f"a checksum in {piece.file} is wrong")


def copy_pieces(content: Any, target: Path) -> None:
    """So that a copy of the `.pt` file in this folder needs no other."""
    named = {piece.file: root for root, piece in stored_tensors.pieces_in(content)}
    for folder, root in {os.path.dirname(file): root for file, root in named.items()}.items():
        (target / folder).mkdir(exist_ok=True)
        if folder != POOL and Path(root.path, folder, ".metadata").exists():
            named[f"{folder}/.metadata"] = root
    for file, root in named.items():
        if not (target / file).exists():  # a name is never used for other bytes
            files.copy(Path(root.find(file)), target / file)


def in_folders(folders: Iterable[Path]) -> list[Path]:
    """The folders of pieces and the pooled pieces that are in these."""
    return [
        path
        for folder in folders
        for pattern in (f"{SHARDS}{'?' * 32}", f"{POOL}/{'?' * 32}")
        for path in folder.glob(pattern)
    ]


def remove_unnamed(candidates: Iterable[Path], contents: Iterable[Any]) -> None:
    named = {
        part for content in contents for _, piece in stored_tensors.pieces_in(content) for part in piece.file.split("/")
    }
    for path in (each for each in candidates if each.name not in named):
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
                path.parent.rmdir()  # if that was the last
