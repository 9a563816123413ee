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
from typing import Any, NamedTuple

from nbddp._cluster import machine
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._run.metrics import Record
from nbddp._run.status import State
from nbddp._storage import checkpoint_files, files, records
from nbddp._storage.folder import RunFolder
from nbddp._storage.provenance import Provenance
from nbddp._storage.shard_folders import Place
from nbddp._supervisor.decisions.failures import Failure
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.recording import endings, folder_rules
from nbddp._supervisor.recording.file_service import FileService
from nbddp._supervisor.recording.provenance_writer import ProvenanceWriter
from nbddp._supervisor.recording.result_writer import ResultWriter, Resumed, SentResult, reason
from nbddp._transfer.memory.segment import Segment

# Facts that a resume drops.
_OF_ONE_RUN = (
    *("result", "earlier_result", "unstored", "error", "outcome", "notes"),
    *("steps", "seconds", "started", "detached", "value", "pruned", "reported"),
)
_MOST_NOTES = 50


class Handed(NamedTuple):
    """What lets a recorder in another process go on, with the folder's lock."""

    cwd: str
    facts: dict[str, Any]
    awaits_restore: bool
    resumed: Resumed | None
    provenance: Provenance


class Recorder(Observer):
    label = "The run folder's writer"

    def __init__(self, job: Job, note: Callable[[str], None]) -> None:
        self.home: Callable[[], RunFolder] | None = None  # for a sweep's trial, says where its folder belongs now
        self._description, self._status = job.description, job.status
        self._job, self._provenance = job, ProvenanceWriter(job)
        self._options: dict[str, Any] = {}
        self._note = note
        self._cwd = os.getcwd()
        self._info: dict[str, Any] = {}
        self._awaits_restore = False
        self._resumed: Resumed | None = None
        self._placeholder: dict[str, Any] | None = None  # in run.json, until the run has ranks
        self._complained = self._has_lost_metrics = False
        self._goes_on = False
        self.files = FileService(self._cwd)

    @property
    def facts(self) -> dict[str, Any]:
        """What run.json has, or is about to have."""
        return self._info

    def add_facts(self, **facts: Any) -> None:
        self._info.update(facts)

    def hand_over(self) -> Handed:
        return Handed(self._cwd, self._info, self._awaits_restore, self._resumed, self._job.provenance)

    def take_over(self, handed: Handed, folder: RunFolder) -> None:
        self._cwd, self._info, self._awaits_restore, self._resumed, self._job.provenance = handed
        self._status.set_folder(folder)

    def going_on(self) -> FolderOptions:
        """For a later cell. The id tells this run from one that has since taken its folder."""
        if (folder := self._status.folder) is None:
            return FolderOptions()
        return FolderOptions(str(folder.path), goes_on=self._info.get("id"), awaits_restore=self._awaits_restore)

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
                folder.clear(but_the_result=asked.keeps_result)
            on_error.callback(folder.free_reserve)
            with contextlib.nullcontext() if asked.is_needed else contextlib.suppress(OSError):
                folder.reserve(earlier or {})
            if earlier is None or (asked.overwrite and not asked.keeps_result):
                self._placeholder = {"title": self._description.title, "status": "failed", "seed": None, "ranks": 0}
                folder.write_info(self._placeholder)
            self._info = {} if asked.overwrite else {**_lasting(earlier or {}), "status": None}
            if source is not None:
                self._go_on_from(folder, source)
            if asked.resume or asked.keeps_result or asked.goes_on:
                found = earlier if earlier and not self._placeholder else {}
                self._resumed = Resumed(found, has_checkpoint=folder.checkpoints.last.exists())
                if self._resumed.earlier is not None:
                    self._info["earlier_result"] = self._resumed.earlier
            self._info["id"], self._goes_on = asked.goes_on or uuid.uuid4().hex, asked.goes_on is not None
            if asked.resume:
                folder.checkpoints.mend()
                self._status.metrics._read(records.read(folder.metrics))
            self._awaits_restore = bool(asked.resume or asked.awaits_restore) and folder.checkpoints.last.exists()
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
        self.files.cwd, self.files.ranks_are_here = self._cwd, options.cluster._is_this_machine
        metrics = self._status.metrics
        metrics._start({*range(self._description.size), *metrics._attempts}, self._description.size)
        if self._status.folder is not None:
            with self._going_on_regardless(self._status.folder.path):
                if (folder := self._folder_if_there()) is None:
                    self.folder()
                else:
                    self._describe(folder)

    def _describe(self, folder: RunFolder) -> None:
        job = self._description
        self._info.update(title=job.title, status="running", seed=self._status.seed, ranks=job.size, where=job.where)
        self._info.update(options=self._options, host=platform.node(), boot=machine.boot_id())
        self._info.setdefault("started", time.time() - self._status.elapsed)
        self._info.setdefault("id", self._status.run_id)
        with self._going_on_regardless(folder.path):
            folder.write_info(self._info)
        self._append(folder.metrics, records.start(sorted(self._status.metrics._attempts), job.size))
        for rank in range(job.size):
            self._append(folder.log(rank), "")
        self._provenance.start(self._cwd)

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
        if (folder := self._folder_if_there()) is not None:
            self._append(folder.errors, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n\n")

    def _append(self, path: Path, text: str) -> None:
        assert self._status.folder is not None
        with self._going_on_regardless(path):
            self._status.folder.append(path, text)

    @contextlib.contextmanager
    def _going_on_regardless(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._has_lost_metrics |= path.name == "metrics.jsonl"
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
            if isinstance(request, messages.FileRequest):
                return self.files.answer(request, segment, send, self.folder)
            if isinstance(request, messages.Fetch):
                return self._fetch(request.which, send)
            checkpoint_store = self.folder().checkpoints
            if isinstance(request, messages.AskStanding):
                return send(messages.Answer(tuple(checkpoint_store.standing())))
            assert segment is not None
            self._keep_what_was_not_restored(checkpoint_store)
            checkpoint_store.store(lambda file: endings.copy(segment, file), is_best=request.is_best)
            self._note_save()
            send(messages.Answer())
        except (OSError, ValueError, RuntimeError) as error:
            send(messages.Answer(refusal=error))

    def place(self, kind: str) -> Place:
        return self.files.place(kind, self.folder)

    def _fetch(self, which: str, send: Callable[..., None]) -> None:
        self._awaits_restore, folder = False, self._folder_if_there()
        path = None if folder is None else folder.checkpoints.folder / f"{which}.pt"
        if path is None or not path.exists():
            return send(messages.Answer())
        checkpoint_files.load(path, thoroughly=True)
        if self._resumed is not None:
            self._resumed.has_restored = True
        with open(path, "rb") as file:
            send(messages.Answer(str(path)), file.fileno())

    def _note_save(self) -> None:
        """From now on the checkpoint is further than the result that the folder had."""
        if self._resumed is not None:
            self._resumed.has_saved = True
        if self._info.pop("earlier_result", None) is not None:
            with self._going_on_regardless(self.folder().info_file):
                self.folder().write_info(self._info)

    def follow_move(self) -> None:
        folder = self._status.folder
        if folder is not None and folder.is_gone() and (moved := folder.moved()) is not None:
            self._status.set_folder(moved)
            if self.home is None:  # a sweep says so itself
                self._note(f"The run's folder was moved, and the run goes on in {moved.path}.")

    def _folder_if_there(self) -> RunFolder | None:
        """None once it has been deleted, since its path may be another run's by now."""
        self.follow_move()
        folder = self._status.folder
        return None if folder is None or folder.is_gone() else folder

    def folder(self) -> RunFolder:
        """The run's folder. It is made now if the run has none, or has lost it."""
        state = self._status
        if (folder := self._folder_if_there()) is None:
            if (lost := state.folder) is not None:
                lost.close()
                folder = lost if self.home is None else self.home()
                self._note(f"{lost.path} was deleted during the run, so it is made again.")
            if folder is None or folder_rules.is_taken(folder):
                folder = self._new_folder()
            self._awaits_restore, self._resumed = False, None
            self._info.pop("earlier_result", None)
            folder.acquire()
            if self._info.get("detached") is not None:
                folder.keep_others_from_writing()
            state.set_folder(folder)
            with contextlib.suppress(OSError):
                folder.reserve(self._info)
            self._describe(folder)
            for rank, texts in state.output.items():
                self.output(rank, "".join(texts))
            for rank, logged in state.metrics._records().items():
                self.metrics(rank, logged)
        return folder

    def _keep_what_was_not_restored(self, checkpoint_store: checkpoint_files.CheckpointStore) -> None:
        if self._awaits_restore:
            self._note(
                "The run was to resume, but it saves without having called nbddp.restore, so it has started over. "
                f"The checkpoint that it replaces is kept as {checkpoint_store.keep_aside()}."
            )
            self._awaits_restore = False  # only now, or a save after one that found the disk full would replace it

    def store_result(self, sent: SentResult, state: State) -> OSError | None:
        """Store what the ranks sent, as far as it fits. Gives the error that says so if it is not all there."""
        try:
            folder = self.folder()
            writer = ResultWriter(folder.result, self._note)
            entry = self._info["result"] = writer.write(sent, state, self._resumed)
            if entry.get("states") is True or writer.error is None or not folder.result.states.exists():
                self._info.pop("earlier_result", None)
            if self._status.metrics or self._status.ranks[0].step_times:
                entry["summary"] = False
                with contextlib.suppress(OSError):  # tables then read the metrics themselves
                    endings.write_summary(folder.result, self._status, self._info.get("metric"))
                    entry["summary"] = True
            checkpoint_files.remove_unused_pieces(folder.path)
            if self._has_lost_metrics:
                self._rewrite_metrics(folder)
            if writer.error is not None:
                raise writer.error
        except OSError as error:
            self._info["unstored"] = True
            advice = "Free some space" if files.is_disk_full(error) else "Mend that"
            where = self._status.folder and self._status.folder.path
            return OSError(
                f"The run's result could not all be stored in {where}: {reason(error)}. {advice}, and run it "
                "again with resume=True."
            )
        return None

    def _rewrite_metrics(self, folder: RunFolder) -> None:
        with files.atomically(folder.metrics) as file:
            for rank, logged in self._status.metrics._records().items():
                file.write(records.values(rank, logged).encode())

    def store_error(self, failure: Failure | None, error: Exception | None) -> None:
        """`error` is the supervisor's own."""
        if (folder := self._folder_if_there()) is not None and (failure is not None or error is not None):
            with contextlib.suppress(OSError):  # run.json has its first line
                endings.write_error(folder.result, failure, error)
                self._info["error"] = True

    def close(self) -> None:
        """Write how the run has ended, and let go of its folder."""
        self._provenance.finish()
        if (held := self._status.folder) is None or not held.is_held:
            return
        if (folder := self._folder_if_there()) is None:
            return held.close()
        status = self._status
        with contextlib.closing(folder), self._going_on_regardless(folder.path):
            ending = {"status": "failed" if status.state == "running" else status.state, "outcome": status.outcome}
            if self._info.get("status") == "running":
                steps = getattr(status.ranks[0].heartbeat, "iterations", 0)
                self._info.update(ending, seconds=status.elapsed, steps=steps)
                folder.write_ending(self._info)
            elif self._placeholder is not None:
                folder.write_ending({**self._placeholder, **ending})
            else:
                folder.free_reserve()


def _lasting(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if name not in _OF_ONE_RUN}
