"""Writes a run's folder while the run goes on. The kernel does all the writing, so the ranks need not see its disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from nbddp._protocol import messages
from nbddp._run.metrics import Record
from nbddp._storage import checkpoint_files, files, records
from nbddp._storage.folder import RunFolder
from nbddp._transfer.memory.segment import Segment

if TYPE_CHECKING:
    from nbddp._kernel.options import FolderOptions, Options
    from nbddp._run.run import RunState

_IN_A_CELL = " In a cell these are --resume and --overwrite. With no --run-dir it goes on in the last cell's folder."


class Recorder:
    def __init__(self, state: RunState, options: Options, note: Callable[[str], None]) -> None:
        self._state = state
        self._options = options
        self._note = note
        self._cwd = os.getcwd()
        self._info: dict[str, Any] = {}
        self._awaits_restore = False
        self._complained = False
        self._goes_on = False

    @property
    def run_id(self) -> str | None:
        """Tells the run from one that has since taken its folder."""
        return self._info.get("id")

    def open(self, asked: FolderOptions) -> int | None:
        """Take the folder, or raise having changed nothing. Gives the seed of the run that is resumed."""
        if asked.goes_on is not None and not _still_holds(asked):
            self._note(f"{asked.run_dir} no longer holds the earlier cells' run, so this cell does not go on in it.")
            return None
        source = _source(asked)
        if asked.run_dir is None and source is None:
            return None
        folder = RunFolder(asked.run_dir) if asked.run_dir is not None else self._new_folder()
        with contextlib.ExitStack() as on_error:
            on_error.callback(folder.close)
            folder.acquire()
            earlier = _admit(folder, asked, source, self._state.is_cell)
            if asked.overwrite:
                folder.clear()
            if earlier is None or asked.overwrite:
                folder.write_info({"title": self._state.title, "status": "failed", "seed": None, "ranks": 0})
            self._info = {} if asked.overwrite else {**(earlier or {}), "status": None}
            if source is not None:
                self._take_over(folder, source)
            self._info["id"], self._goes_on = asked.goes_on or uuid.uuid4().hex, asked.goes_on is not None
            if asked.resume:
                folder.checkpoints.mend()
                self._state.metrics._read(records.read(folder.metrics))
                self._awaits_restore = folder.checkpoints.last.exists()
            on_error.pop_all()
        self._state.folder = folder
        return self._info.get("seed") if asked.resume else None

    def _new_folder(self) -> RunFolder:
        folder = RunFolder.new(self._cwd, self._state.title)
        self._note(f"This run's folder is {os.path.relpath(folder.path, self._cwd)}. run_dir names another.")
        return folder

    def _take_over(self, folder: RunFolder, source: Path) -> None:
        folder.checkpoints.take_over(source)
        other = RunFolder(source.parent.parent)
        with contextlib.suppress(FileExistsError):  # the checkpoint was moved out of its run
            self._info = {"seed": (other.info() or {}).get("seed"), "resumed_from": str(source)}
            if other.metrics.exists():
                with open(other.metrics, "rb") as original, files.atomically(folder.metrics) as copy:
                    shutil.copyfileobj(original, copy)

    def begin_attempt(self) -> None:
        metrics = self._state.metrics
        metrics._start({*range(self._state.size), *metrics._attempts}, self._state.size)
        if self._state.folder is not None:
            self._describe(self._state.folder)

    def _describe(self, folder: RunFolder) -> None:
        state, options = self._state, self._options
        given = {name: getattr(options, name) for name in ("nprocs", "gpus", "backend", "timeout", "deterministic")}
        self._info.update(title=state.title, status="running", seed=state.seed, ranks=state.size, where=state.where)
        self._info["options"] = {**given, "env": sorted(options.env)}  # not their values, which may be secrets
        self._info.setdefault("id", uuid.uuid4().hex)
        with self._going_on_regardless(folder.path):
            folder.write_info(self._info)
        self._append(folder.metrics, records.start(sorted(state.metrics._attempts), state.size))
        for rank in range(state.size):
            self._append(folder.log(rank), "")

    def next_steps(self) -> dict[str, int]:
        """Where new ranks must go on counting, so that they replace nothing that earlier cells logged."""
        found: dict[str, int] = {}
        for line in records.read(self._state.folder.metrics) if self._goes_on and self._state.folder else ():
            if "event" not in line:
                found[line["name"]] = max(found.get(line["name"], 0), line["step"] + 1)
        return found

    def add_output(self, rank: int, text: str) -> None:
        if self._state.folder is not None:
            self._append(self._state.folder.log(rank), text)

    def add_metrics(self, rank: int, logged: list[Record]) -> None:
        if self._state.folder is not None and logged:
            self._append(self._state.folder.metrics, records.values(rank, logged))

    def add_error(self, text: str) -> None:
        if self._state.folder is not None:
            self._append(self._state.folder.errors, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n\n")

    def _append(self, path: Path, text: str) -> None:
        assert self._state.folder is not None
        with self._going_on_regardless(path):
            self._state.folder.append(path, text)

    @contextlib.contextmanager
    def _going_on_regardless(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                self._note(
                    f"Cannot write {path}: {os.strerror(error.errno or 0)}. The run goes on, and keeps all in memory."
                )

    def rewind(self, times: dict[int, float]) -> None:
        if not times and self._goes_on:  # there is no checkpoint, and no earlier attempt that this one repeats
            return
        metrics, folder = self._state.metrics, self._state.folder
        times = {rank: times.get(rank, 0.0) for rank in (*times, *metrics._attempts)}
        metrics._rewind(times)
        if folder is not None:
            self._append(folder.metrics, records.rewind(times))

    def answer(self, request: Any, segment: Segment | None, send: Callable[..., None]) -> None:
        """To a rank's `AskStanding`, `Store` or `Fetch`. `send` takes the answer, and a descriptor to attach."""
        try:
            if isinstance(request, messages.Fetch):
                return self._fetch(request.which, send)
            checkpoint_store = self._checkpoint_store()
            if isinstance(request, messages.AskStanding):
                return send(messages.Answer(tuple(checkpoint_store.standing())))
            assert segment is not None
            self._keep_what_was_not_restored(checkpoint_store)
            checkpoint_store.store(lambda file: _copy(segment, file), is_best=request.is_best)
            send(messages.Answer())
        except (OSError, ValueError, RuntimeError) as error:
            send(messages.Answer(refusal=error))

    def _fetch(self, which: str, send: Callable[..., None]) -> None:
        self._awaits_restore = False
        path = None if self._state.folder is None else self._state.folder.checkpoints.folder / f"{which}.pt"
        if path is None or not path.exists():
            return send(messages.Answer())
        checkpoint_files.load(path, thoroughly=True)
        with open(path, "rb") as file:
            send(messages.Answer(str(path)), file.fileno())

    def _checkpoint_store(self) -> checkpoint_files.CheckpointStore:
        state = self._state
        if state.folder is None or state.folder.is_gone():
            if (folder := state.folder) is not None:
                folder.close()
                self._note(f"{folder.path} was deleted or moved during the run, so it is made again.")
            if folder is None or _is_taken(folder):
                folder = self._new_folder()
            self._awaits_restore = False
            folder.acquire()
            state.folder = folder
            self._describe(folder)
            for rank, texts in state.output.items():
                self.add_output(rank, "".join(texts))
            for rank, logged in state.metrics._records().items():
                self.add_metrics(rank, logged)
        return state.folder.checkpoints

    def _keep_what_was_not_restored(self, checkpoint_store: checkpoint_files.CheckpointStore) -> None:
        if self._awaits_restore:
            self._awaits_restore = False
            self._note(
                "The run was to resume, but it saves without having called nbddp.restore, so it has started over. "
                f"The checkpoint that it replaces is kept as {checkpoint_store.keep_aside()}."
            )

    def close(self) -> None:
        if (folder := self._state.folder) is not None:
            with contextlib.closing(folder), self._going_on_regardless(folder.path):
                if self._info.get("status") == "running" and not folder.is_gone():
                    self._info["status"] = "failed" if self._state.status == "running" else self._state.status
                    folder.write_info({**self._info, "seconds": self._state.elapsed})


def check_folder(asked: FolderOptions, *, is_cell: bool) -> None:
    """Raise what `Recorder.open` would, and change nothing."""
    source = _source(asked)
    if asked.run_dir is not None and (asked.goes_on is None or _still_holds(asked)):
        folder = RunFolder(asked.run_dir)
        if folder.is_in_use():
            raise folder.busy()
        _admit(folder, asked, source, is_cell)


def _admit(folder: RunFolder, asked: FolderOptions, source: Path | None, is_cell: bool) -> dict[str, Any] | None:
    """The facts of the run that is there, if any."""
    earlier = folder.info()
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


def _still_holds(asked: FolderOptions) -> bool:
    with contextlib.suppress(OSError, ValueError):
        info = RunFolder(str(asked.run_dir)).info()
        return info is None or info.get("id", asked.goes_on) == asked.goes_on
    return False


def _is_taken(folder: RunFolder) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return folder.info() is not None
    return True


def _source(asked: FolderOptions) -> Path | None:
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


def _copy(segment: Segment, file: BinaryIO) -> None:
    buffer = memoryview(bytearray(min(segment.size, 1 << 24)))
    for offset in range(0, segment.size, len(buffer)):
        piece = buffer[: segment.size - offset]
        segment.read_into(offset, piece)
        file.write(piece)
