"""One run's folder: whose it is, who is using it, and its files."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import struct
import sys
import time
from pathlib import Path
from typing import Any

from nbddp._storage import checkpoint_files, files, image_files

PARENT = "nbddp-runs"

_INFO, _LOCK = "run.json", ".nbddp-lock"
_CLUTTER = (".DS_Store", ".ipynb_checkpoints", "lost+found", _LOCK, files.UNFINISHED)

_locked: set[RunFolder] = set()


def _lock(fd: int) -> None:
    """The lock belongs to this descriptor. `lockf`'s ends when the process closes any, as in copying the folder."""
    if sys.platform == "linux":
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _let_go_in_child() -> None:
    """A loader's worker must not keep a folder locked after its run."""
    for folder in list(_locked):
        folder.close()


os.register_at_fork(after_in_child=_let_go_in_child)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.checkpoints = checkpoint_files.CheckpointStore(self.path / "checkpoints")
        self.metrics = self.path / "metrics.jsonl"
        self.errors = self.path / "errors.log"
        self._lock: int | None = None
        self._appending: dict[Path, int] = {}

    @classmethod
    def new(cls, parent: str, title: str) -> RunFolder:
        """A folder that nobody else has."""
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_]', '', title)[:40] or 'run'}"
        for number in range(1, 10_000):
            path = Path(parent, PARENT, name if number == 1 else f"{name}-{number}")
            try:
                path.mkdir(parents=True)
            except FileExistsError:
                continue
            return cls(path)
        raise FileExistsError(f"No new folder can be made in {Path(parent, PARENT)}. Give a run_dir.")

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def logged_ranks(self) -> list[int]:
        names = (re.fullmatch(r"rank(\d+)\.log", path.name) for path in self.log(0).parent.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def info(self) -> dict[str, Any] | None:
        """The content of run.json, or None for a folder that is empty or missing. Any other is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. A run needs a folder.")
        names = (
            sorted(name for name in os.listdir(self.path) if not name.startswith(_CLUTTER))
            if self.path.exists()
            else []
        )
        if not names:
            return None
        try:
            info = json.loads((self.path / _INFO).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            info = None
        if not isinstance(info, dict) or "nbddp_format" not in info:
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise FileExistsError(
                f"{self.path} holds other files ({listed}) and no {_INFO} of nbddp's. Nothing was changed. "
                "A run needs a new or empty folder, which may be inside this one."
            )
        checkpoint_files.check_format(info["nbddp_format"], self.path)
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with files.atomically(self.path / _INFO) as file:
            file.write(json.dumps({**info, "nbddp_format": checkpoint_files.FORMAT}, indent=2).encode() + b"\n")

    def acquire(self) -> None:
        """Take the folder for one run, and sweep up what a killed one left half written."""
        self.info()
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._try_lock():
            raise self.busy()
        for path in self.checkpoints.folder.glob(f"{files.UNFINISHED}*"):
            path.unlink(missing_ok=True)

    def busy(self) -> RuntimeError:
        return RuntimeError(f"Another run is using {self.path}. Stop that one, or choose another run_dir.")

    def is_gone(self) -> bool:
        """Whether the folder that was acquired has been deleted or moved since."""
        try:
            return self._lock is not None and not os.path.samestat(os.fstat(self._lock), os.stat(self.path / _LOCK))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def _try_lock(self) -> bool:
        fd = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(fd)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                os.close(fd)
                return False
        self._lock = fd
        _locked.add(self)
        return True

    def is_in_use(self) -> bool:
        try:
            with open(self.path / _LOCK, "rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN) and os.access(self.path / _LOCK, os.R_OK)
        return False

    def close(self) -> None:
        while self._appending:
            os.close(self._appending.popitem()[1])
        if self._lock is not None:
            fd, self._lock = self._lock, None
            _locked.discard(self)
            os.close(fd)

    def clear(self) -> None:
        """Remove the files that nbddp wrote, and no others."""
        for path in (*self.checkpoints.files(), *map(self.log, self.logged_ranks()), self.metrics, self.errors):
            path.unlink(missing_ok=True)
        image_files.clear(self.path)

    def append(self, path: Path, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        if path not in self._appending:
            path.parent.mkdir(exist_ok=True)
            fd = self._appending[path] = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            if (size := os.fstat(fd).st_size) and os.pread(fd, 1, size - 1) != b"\n":
                data = b"\n" + data  # after half a line
        try:
            while data:
                data = data[os.write(self._appending[path], data) :]
        except OSError:
            os.close(self._appending.pop(path))
            raise
