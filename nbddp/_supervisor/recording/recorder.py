"""Writes a run's folder while the run goes on. No rank writes there, so none needs to see this disk."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbddp._cluster import machine
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._run.metrics import Record
from nbddp._storage import checkpoint_files, files, records
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.decisions.failures import Failure
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.recording import endings, folder_rules
from nbddp._transfer.memory.segment import Segment

# Facts that a resume drops.
_OF_ONE_RUN = ("result", "error", "outcome", "notes", "steps", "seconds", "started", "detached", "value", "pruned")
_MOST_NOTES = 50

Handed = tuple[str, dict[str, Any], bool]


class Recorder(Observer):
    label = "The run folder's writer"

    def __init__(self, job: Job, note: Callable[[str], None]) -> None:
        self._description, self._status = job.description, job.status
        self._options: dict[str, Any] = {}
        self._note = note
        self._cwd = os.getcwd()
        self._info: dict[str, Any] = {}
        self._awaits_restore = False
        self._complained = False
        self._goes_on = False

    @property
    def facts(self) -> dict[str, Any]:
        """What run.json has, or is about to have."""
        return self._info

    def add_facts(self, **facts: Any) -> None:
        self._info.update(facts)

    def hand_over(self) -> Handed:
        """With the folder's lock, it lets a recorder in another process go on."""
        return self._cwd, self._info, self._awaits_restore

    def take_over(self, handed: Handed, folder: RunFolder) -> None:
        self._cwd, self._info, self._awaits_restore = handed
        self._status.set_folder(folder)

    def going_on(self) -> FolderOptions:
        """For a later cell. The id tells this run from one that has since taken its folder."""
        folder = self._status.folder
        return FolderOptions() if folder is None else FolderOptions(str(folder.path), goes_on=self._info.get("id"))

    def open(self, asked: FolderOptions) -> int | None:
        """Take the folder, or raise having changed nothing. Gives the seed of the run that is resumed."""
        if asked.goes_on is not None and not folder_rules.still_holds(asked):
            self._note(f"{asked.run_dir} no longer holds the earlier cells' run, so this cell does not go on in it.")
            return None
        source = folder_rules.source_of(asked)
        if asked.run_dir is None and source is None and not asked.is_needed:
            return None
        folder = RunFolder(asked.run_dir) if asked.run_dir is not None else self._new_folder(say=not asked.is_needed)
        with contextlib.ExitStack() as on_error:
            on_error.callback(folder.close)
            folder.acquire()
            earlier = folder_rules.admit(folder, asked, source, self._description.is_cell)
            if asked.is_needed and earlier is None:
                folder.keep_others_from_writing()
            if asked.overwrite:
                folder.clear()
            if earlier is None or asked.overwrite:
                folder.write_info({"title": self._description.title, "status": "failed", "seed": None, "ranks": 0})
            self._info = {} if asked.overwrite else {**_lasting(earlier or {}), "status": None}
            if source is not None:
                self._go_on_from(folder, source)
            self._info["id"], self._goes_on = asked.goes_on or uuid.uuid4().hex, asked.goes_on is not None
            if asked.resume:
                folder.checkpoints.mend()
                self._status.metrics._read(records.read(folder.metrics))
                self._awaits_restore = folder.checkpoints.last.exists()
            on_error.pop_all()
        self._status.set_folder(folder)
        return self._info.get("seed") if asked.resume else None

    def _new_folder(self, *, say: bool = True) -> RunFolder:
        folder = RunFolder.new(self._cwd, self._description.title)
        if say:
            self._note(f"This run's folder is {os.path.relpath(folder.path, self._cwd)}. run_dir names another.")
        return folder

    def _go_on_from(self, folder: RunFolder, source: Path) -> None:
        folder.checkpoints.take_over(source)
        other = RunFolder(source.parent.parent)
        with contextlib.suppress(FileExistsError):  # the checkpoint was moved out of its run
            self._info = {"seed": (other.info() or {}).get("seed"), "resumed_from": str(source)}
            if other.metrics.exists():
                with open(other.metrics, "rb") as original, files.atomically(folder.metrics) as copy:
                    shutil.copyfileobj(original, copy)

    def begin_attempt(self, options: Options) -> None:
        given = {name: getattr(options, name) for name in ("nprocs", "gpus", "backend", "timeout", "deterministic")}
        self._options = {**given, "env": sorted(options.env)}  # not their values, which may be secrets
        self._info["gpu_names"] = list(options.gpu_names) if options.cluster._is_this_machine else []
        metrics = self._status.metrics
        metrics._start({*range(self._description.size), *metrics._attempts}, self._description.size)
        if self._status.folder is not None:
            self._describe(self._status.folder)

    def _describe(self, folder: RunFolder) -> None:
        job = self._description
        self._info.update(title=job.title, status="running", seed=self._status.seed, ranks=job.size, where=job.where)
        self._info.update(options=self._options, host=platform.node(), boot=machine.boot_id())
        self._info.setdefault("started", time.time() - self._status.elapsed)
        self._info.setdefault("id", uuid.uuid4().hex)
        with self._going_on_regardless(folder.path):
            folder.write_info(self._info)
        self._append(folder.metrics, records.start(sorted(self._status.metrics._attempts), job.size))
        for rank in range(job.size):
            self._append(folder.log(rank), "")

    def next_steps(self) -> dict[str, int]:
        """Where new ranks must go on counting, so that they replace nothing that earlier cells logged."""
        found: dict[str, int] = {}
        for line in records.read(self._status.folder.metrics) if self._goes_on and self._status.folder else ():
            if "event" not in line:
                found[line["name"]] = max(found.get(line["name"], 0), line["step"] + 1)
        return found

    def output(self, rank: int, text: str) -> None:
        if self._status.folder is not None:
            self._append(self._status.folder.log(rank), text)

    def metrics(self, rank: int, logged: list[Record]) -> None:
        if self._status.folder is not None and logged:
            self._append(self._status.folder.metrics, records.values(rank, logged))

    def note(self, text: str) -> None:
        if len(self._info.setdefault("notes", [])) < _MOST_NOTES:
            self._info["notes"].append(text)

    def failure(self, text: str) -> None:
        if self._status.folder is not None:
            self._append(self._status.folder.errors, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n\n")

    def _append(self, path: Path, text: str) -> None:
        assert self._status.folder is not None
        with self._going_on_regardless(path):
            self._status.folder.append(path, text)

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

    def _rewind(self, times: dict[int, float]) -> None:
        if not times and self._goes_on:  # there is no checkpoint, and no earlier attempt that this one repeats
            return
        metrics, folder = self._status.metrics, self._status.folder
        times = {rank: times.get(rank, 0.0) for rank in (*times, *metrics._attempts)}
        metrics._rewind(times)
        if folder is not None:
            self._append(folder.metrics, records.rewind(times))

    def answer(
        self, rank: int, request: messages.FolderRequest, segment: Segment | None, send: Callable[..., None]
    ) -> None:
        """`send` takes the answer, and a descriptor to attach."""
        if isinstance(request, messages.Rewind):
            return self._rewind(request.times) if rank == 0 else None
        try:
            if isinstance(request, messages.Fetch):
                return self._fetch(request.which, send)
            checkpoint_store = self.folder().checkpoints
            if isinstance(request, messages.AskStanding):
                return send(messages.Answer(tuple(checkpoint_store.standing())))
            assert segment is not None
            self._keep_what_was_not_restored(checkpoint_store)
            checkpoint_store.store(lambda file: endings.copy(segment, file), is_best=request.is_best)
            send(messages.Answer())
        except (OSError, ValueError, RuntimeError) as error:
            send(messages.Answer(refusal=error))

    def _fetch(self, which: str, send: Callable[..., None]) -> None:
        self._awaits_restore = False
        path = None if self._status.folder is None else self._status.folder.checkpoints.folder / f"{which}.pt"
        if path is None or not path.exists():
            return send(messages.Answer())
        checkpoint_files.load(path, thoroughly=True)
        with open(path, "rb") as file:
            send(messages.Answer(str(path)), file.fileno())

    def folder(self) -> RunFolder:
        """It is made now if the run has none, or has lost it."""
        state = self._status
        if state.folder is not None and state.folder.is_gone() and (moved := state.folder.moved()) is not None:
            state.set_folder(moved)
            self._note(f"The run's folder was moved, and the run goes on in {moved.path}.")
        if (folder := state.folder) is None or folder.is_gone():
            if folder is not None:
                folder.close()
                self._note(f"{folder.path} was deleted during the run, so it is made again.")
            if folder is None or folder_rules.is_taken(folder):
                folder = self._new_folder()
            self._awaits_restore = False
            folder.acquire()
            if self._info.get("detached") is not None:
                folder.keep_others_from_writing()
            state.set_folder(folder)
            self._describe(folder)
            for rank, texts in state.output.items():
                self.output(rank, "".join(texts))
            for rank, logged in state.metrics._records().items():
                self.metrics(rank, logged)
        return folder

    def _keep_what_was_not_restored(self, checkpoint_store: checkpoint_files.CheckpointStore) -> None:
        if self._awaits_restore:
            self._awaits_restore = False
            self._note(
                "The run was to resume, but it saves without having called nbddp.restore, so it has started over. "
                f"The checkpoint that it replaces is kept as {checkpoint_store.keep_aside()}."
            )

    def store(self, result: endings.Stored | None, failure: Failure | None, error: Exception | None) -> None:
        """At the end. `error` is the supervisor's own."""
        if (folder := self._status.folder) is None or (result is None and folder.is_gone()):
            return
        with self._going_on_regardless(folder.path):
            files = self.folder().result
            if result is not None:
                self._info["result"] = endings.write_result(files, result)
            if failure is not None or error is not None:
                endings.write_error(files, failure, error)
                self._info["error"] = True
            if result is not None and (self._status.metrics or self._status.ranks[0].step_times):
                endings.write_summary(files, self._status)
                self._info["result"]["summary"] = True

    def close(self) -> None:
        if (folder := self._status.folder) is not None:
            with contextlib.closing(folder), self._going_on_regardless(folder.path):
                if self._info.get("status") == "running" and not folder.is_gone():
                    self._info["status"] = "failed" if self._status.state == "running" else self._status.state
                    steps = getattr(self._status.ranks[0].heartbeat, "iterations", 0)
                    self._info.update(seconds=self._status.elapsed, outcome=self._status.outcome, steps=steps)
                    folder.write_info(self._info)


def _lasting(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name not in _OF_ONE_RUN}
