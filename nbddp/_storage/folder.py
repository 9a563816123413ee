"""The folder of a run or a sweep: whose it is, who is using it, and its files."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any, Self

from nbddp._storage import checkpoint_files, files, image_files, locks, provenance
from nbddp._storage.result_files import ResultFiles

PARENT = "nbddp-runs"

_LOCK, _STOP, _RESERVE = locks.NAME, ".nbddp-stop", ".nbddp-reserve"
_CLUTTER = (".DS_Store", ".ipynb_checkpoints", "lost+found", _LOCK, _STOP, _RESERVE, files.UNFINISHED)
_ENDING_SIZE = 16 << 10  # bytes that the facts may grow by during a run

_TRASH = re.compile(r"\.?Trash(-\d+)?|\.trashed.*")

_locked: set[Folder] = set()


def _let_go_in_child() -> None:
    """A loader's worker must not keep a folder locked after its run."""
    for folder in list(_locked):
        folder.close()


os.register_at_fork(after_in_child=_let_go_in_child)


def _encoded(info: dict[str, Any]) -> bytes:
    return json.dumps({**info, "nbddp_format": checkpoint_files.FORMAT}, indent=2).encode() + b"\n"


def _is_own_file(path: Path) -> bool:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return status.st_uid == os.getuid() and status.st_nlink == 1
    return False


class Folder:
    """What the folders of runs and of sweeps have in common."""

    kind: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._lock: int | None = None

    @property
    def info_file(self) -> Path:
        return self.path / f"{self.kind}.json"

    @classmethod
    def new(cls, parent: str, title: str) -> Self:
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

    def info(self) -> dict[str, Any] | None:
        """The content of `info_file`, or None for a folder that is empty or missing. Any other is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. A {self.kind} needs a folder.")
        names = (
            sorted(name for name in os.listdir(self.path) if not name.startswith(_CLUTTER))
            if self.path.exists()
            else []
        )
        if not names:
            return None
        try:
            info = json.loads(self.info_file.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            info = None
        if not isinstance(info, dict) or "nbddp_format" not in info:
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise FileExistsError(
                f"{self.path} holds other files ({listed}) and no {self.info_file.name} of nbddp's. "
                f"Nothing was changed. A {self.kind} needs a new or empty folder, which may be inside this one."
            )
        checkpoint_files.check_format(info["nbddp_format"], self.path)
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with files.atomically(self.info_file) as file:
            file.write(_encoded(info))

    def reserve(self, info: dict[str, Any]) -> None:
        """Set room aside for `write_ending`, with facts like these."""
        try:
            (self.path / _RESERVE).write_bytes(b" " * (len(_encoded(info)) + _ENDING_SIZE))
        except OSError as error:
            self.free_reserve()
            raise (files.disk_full(error, self.info_file) if files.is_disk_full(error) else error) from None

    def free_reserve(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / _RESERVE).unlink()

    def write_ending(self, info: dict[str, Any]) -> None:
        """Write the last facts, even on a full disk: there they overwrite the reserve, which then takes their name."""
        try:
            self.write_info(info)
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            # A run that found no room for a reserve has the rest of the block that its first facts took.
            target = self.path / _RESERVE if (self.path / _RESERVE).exists() else self.info_file
            room = max(target.stat().st_size, target.stat().st_blocks * 512)
            if len(content := _encoded(info)) > room:
                content = _encoded({**info, "notes": [], "outcome": info.get("outcome", "")[:1000]})
            if len(content) > room:
                raise
            with open(target, "r+b") as file:
                file.write(content)
                file.truncate()
            os.replace(target, self.info_file)
        finally:
            self.free_reserve()

    def acquire(self) -> None:
        """Take the folder for one run, and remove what a killed one left half written."""
        self.info()
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._try_lock():
            raise self.busy()
        for inner in ("checkpoints", "result"):
            for path in (self.path / inner).glob(f"{files.UNFINISHED}*"):
                path.unlink(missing_ok=True)
        self._forget_stops()

    def _forget_stops(self) -> None:
        for path in self.path.glob(f"{_STOP}*"):
            path.unlink(missing_ok=True)

    def keep_others_from_writing(self) -> None:
        """Or its pickled values would be refused, under a umask that lets the group write."""
        with contextlib.suppress(OSError):
            self.path.chmod(self.path.stat().st_mode & ~0o022)

    @property
    def lock(self) -> int:
        """Another process that gets this descriptor holds the lock too."""
        assert self._lock is not None
        return self._lock

    @property
    def is_held(self) -> bool:
        return self._lock is not None

    def take_lock(self, fd: int) -> Self:
        self._lock = fd
        _locked.add(self)
        return self

    def moved(self) -> Self | None:
        """The folder where it now is, if it was moved other than to the trash. That then has the lock."""
        with contextlib.suppress(OSError):
            now = Path(os.readlink(f"/proc/self/fd/{self.lock}"))
            if os.path.samestat(os.fstat(self.lock), os.stat(now)) and not any(map(_TRASH.fullmatch, now.parts)):
                with contextlib.closing(self):
                    return type(self)(now.parent).take_lock(os.dup(self.lock))
        return None

    def ask_to_stop(self, run_id: str, count: int) -> None:
        """From a process that cannot reach the run, as on another machine. `count` is that of interrupts."""
        if os.stat(self.info_file).st_uid != os.getuid():
            raise PermissionError(f"The {self.kind} in {self.path} is another user's, and only they can stop it.")
        try:
            with files.atomically(self.path / _STOP, mode=0o600) as file:
                file.write(json.dumps({run_id: count}).encode())
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            self._empty_stop(run_id, min(count, 2)).touch(0o600)

    def _empty_stop(self, run_id: str, count: int) -> Path:
        """The same request as a name alone, for which a full disk has room."""
        return self.path / f"{_STOP}-{run_id}-{count}"

    def stops_asked(self, run_id: str) -> int:
        counts = [count for count in (1, 2) if _is_own_file(self._empty_stop(run_id, count))]
        if _is_own_file(self.path / _STOP):
            counts.append(int(files.read_json(self.path / _STOP).get(run_id, 0)))
        return max(counts, default=0)

    def busy(self) -> RuntimeError:
        return RuntimeError(f"Another run is using {self.path}. Stop that one, or choose another run_dir.")

    def is_gone(self) -> bool:
        """Whether the folder that was acquired has been deleted or moved since."""
        try:
            return self._lock is not None and not os.path.samestat(os.fstat(self._lock), os.stat(self.path / _LOCK))
        except (FileNotFoundError, NotADirectoryError):
            return True

    def _try_lock(self) -> bool:
        if (fd := locks.take(self.path / _LOCK)) is not None:
            self.take_lock(fd)
        return fd is not None

    def is_in_use(self) -> bool:
        return locks.is_held(self.path / _LOCK)

    def close(self) -> None:
        if self._lock is not None:
            fd, self._lock = self._lock, None
            _locked.discard(self)
            os.close(fd)


class SweepFolder(Folder):
    kind = "sweep"


class RunFolder(Folder):
    kind = "run"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.checkpoints = checkpoint_files.CheckpointStore(self.path / "checkpoints")
        self.result = ResultFiles(self.path / "result")
        self.metrics = self.path / "metrics.jsonl"
        self.errors = self.path / "errors.log"
        self._appending: dict[Path, int] = {}

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank{rank}.log"

    def logged_ranks(self) -> list[int]:
        names = (re.fullmatch(r"rank(\d+)\.log", path.name) for path in self.log(0).parent.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def close(self) -> None:
        while self._appending:
            os.close(self._appending.popitem()[1])
        super().close()

    def clear(self, *, but_the_result: bool = False) -> None:
        """Remove the files that nbddp wrote, and no others."""
        if not but_the_result:
            self.result.clear()
        for path in (*self.checkpoints.files(), *map(self.log, self.logged_ranks()), self.metrics, self.errors):
            path.unlink(missing_ok=True)
        for path in provenance.own_files(self.path):
            path.unlink(missing_ok=True)
        image_files.clear(self.path)
        checkpoint_files.remove_unused_pieces(self.path)

    def remove_own_traces(self) -> None:
        """After `clear`. The folder stays only if it has files of the user's."""
        self._forget_stops()
        for name in (self.info_file.name, _LOCK, _RESERVE):
            (self.path / name).unlink(missing_ok=True)
        for path in (*self.path.iterdir(), self.path):
            with contextlib.suppress(OSError):
                path.rmdir()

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
