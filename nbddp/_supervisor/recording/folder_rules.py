"""Whether a job may have the folder that it asks for."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._storage import checkpoint_files
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.plan import FolderOptions

_IN_A_CELL = " In a cell these are --resume and --overwrite. With no --run-dir it goes on in the last cell's folder."


def check_folder(asked: FolderOptions, *, is_cell: bool) -> None:
    """Raise what `Recorder.open` would, and change nothing."""
    source = source_of(asked)
    if asked.run_dir is not None and (asked.goes_on is None or still_holds(asked)):
        folder = RunFolder(asked.run_dir)
        if folder.is_in_use():
            raise folder.busy()
        admit(folder, asked, source, is_cell)


def admit(folder: RunFolder, asked: FolderOptions, source: Path | None, is_cell: bool) -> dict[str, Any] | None:
    """The facts of the run that is there, if any."""
    earlier = folder.info()
    if earlier is not None:
        whereabouts.check_is_free(folder.path, earlier, resumes=asked.resume is True)
    if source is not None and source.is_relative_to(folder.path):
        raise ValueError(f"{source} is in run_dir itself. Use resume=True, or go on from it in another run_dir.")
    if earlier is not None and not (asked.resume is True or asked.overwrite or asked.goes_on):
        raise FileExistsError(
            f"{folder.path} already holds a run. Go on with it by resume=True, replace it by overwrite=True, "
            f"or choose another run_dir.{_IN_A_CELL if is_cell else ''}"
        )
    if asked.resume is True:
        folder.checkpoints.check()
    return earlier


def still_holds(asked: FolderOptions) -> bool:
    with contextlib.suppress(OSError, ValueError):
        info = RunFolder(str(asked.run_dir)).info()
        return info is None or info.get("id", asked.goes_on) == asked.goes_on
    return False


def is_taken(folder: RunFolder) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return folder.info() is not None
    return True


def source_of(asked: FolderOptions) -> Path | None:
    """The checkpoint that `resume=path` names."""
    if isinstance(asked.resume, bool):
        return None
    path = Path(asked.resume).expanduser().resolve()
    if path.is_dir():
        RunFolder(path).info()
        path = RunFolder(path).checkpoints.last
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}. resume takes a run's folder, or a file in it.")
    checkpoint_files.load(path, thoroughly=True)
    return path
