"""A run's side of being watched. It works between two polls of the ranks, and waits for nobody."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nbddp._compat import cell_files
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._protocol.channel import MOST_FDS, Channel, frame_of
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.watching import registry, updates
from nbddp._transfer.memory.segment import Segment

_EVERY = 0.02  # seconds between two looks at the sockets
_FOLDER_EVERY = 1.0
_LISTED_AFTER = 0.3  # seconds; a job without a folder that is over by then is not worth a socket
_MOST_EVENTS = 10_000  # that wait for a kernel which does not ask


@dataclass(eq=False)
class _Watcher:
    channel: Channel
    events: deque[updates.Event] | None = None  # for the cell that started the run
    cursor: updates.Cursor = field(default_factory=updates.Cursor)
    peeks: list[Future[Segment | None]] = field(default_factory=list)


class Service(Observer):
    label = "Following the run from other kernels"

    def __init__(self, supervisor: Supervisor) -> None:
        self._outcome: object = None
        self._supervisor, self._status, self._recorder = supervisor, supervisor.status, supervisor.recorder
        self._entry: registry.Entry | None = None
        self._watchers: list[_Watcher] = []
        self._looked_at = self._checked_at = -math.inf
        self._is_closed = self._is_unlisted = False
        self._started = time.time() - self._status.elapsed

    def add_starter(self, channel: Channel, outcome: object) -> None:
        """Serve the kernel that started a detached run. It gets `outcome` as that is at the end."""
        self._outcome = outcome
        self._watchers.append(_Watcher(channel, deque(maxlen=_MOST_EVENTS)))

    def _pass_on(self, method: str, *arguments: Any) -> None:
        for watcher in self._watchers:
            if watcher.events is not None:
                watcher.events.append((method, arguments))

    def write(self, rank: int | None, stream: str, text: str) -> None:
        self._pass_on("write", rank, stream, text)

    def note(self, text: str) -> None:
        self._pass_on("note", text)

    def show(self, rank: int, output: messages.Show) -> None:
        self._pass_on("show", rank, output)

    def log_record(self, record: messages.LogRecord) -> None:
        self._pass_on("log_record", record)

    def prompt(self, text: str, *, is_password: bool) -> None:
        if self._status.folder is None:  # the supervisor now stands still, however young the job is
            self._register_without_a_folder()

    def refresh(self, *, at_once: bool = False) -> None:
        if (now := self._status.clock()) < self._looked_at + _EVERY:
            return
        if self._status.folder is None and self._status.elapsed > _LISTED_AFTER:
            self._register_without_a_folder()
        elif self._status.folder is not None and "started" in self._recorder.facts:
            self._look_after_the_folder(now, self._recorder.facts["id"])
        else:
            return
        self._looked_at = now
        for watcher in self._watchers:
            self._serve(watcher)
        for gone in [each for each in self._watchers if each.channel.ended]:
            self._watchers.remove(gone)
            gone.channel.close()

    def _register_without_a_folder(self) -> None:
        try:
            if not self._is_unlisted:
                self._register(self._status.run_id)
        except OSError as error:  # nobody has asked for it, so it is worth no warning
            self._is_unlisted = True
            log.debug("other processes cannot follow the run: %s", error)

    def _look_after_the_folder(self, now: float, run_id: str) -> None:
        assert self._status.folder is not None
        if now > self._checked_at + _FOLDER_EVERY:
            self._checked_at = now
            self._recorder.follow_move()
            self._supervisor.interrupts.insist(self._status.folder.stops_asked(run_id))
            with contextlib.suppress(OSError):  # the next save, or the end, says so
                if self._recorder.facts.get("detached"):
                    self._recorder.folder()  # or nobody could find the run
        self._register(run_id)

    def _register(self, run_id: str) -> None:
        supervisor, folder = self._supervisor, self._status.folder
        about = supervisor.job.description
        facts = {
            "title": about.title,
            "where": about.where,
            "size": about.size,
            "origin": about.origin,
            "started": self._started,
            "is_trial": "sweep" in self._recorder.facts,
            "folder": folder and str(folder.path),
            "detached": self._recorder.facts.get("detached", False),
            "gpus": self._recorder.facts.get("gpu_names", []),
            "pids": list(supervisor.group.ranks.pids.values()) if supervisor.has_ranks else [],
        }
        if self._entry is None:
            self._entry = registry.Entry(run_id, facts)
        self._entry.publish(facts)
        self._accept(self._entry)

    def _accept(self, entry: registry.Entry) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._watchers.append(_Watcher(Channel(entry.listener.accept()[0])))

    def _serve(self, watcher: _Watcher) -> None:
        for message, _ in watcher.channel.drain():
            match message:
                case (updates.NEXT,):
                    self._update(watcher, is_last=False)
                case (updates.STOP, int(count)):
                    log.debug("a watcher asks to stop")
                    self._supervisor.interrupts.insist(count)
                case (updates.PRESS,):
                    self._supervisor.interrupts.add()
                case (updates.PEEK,):
                    watcher.peeks.append(self._supervisor.peek())
        while watcher.peeks and watcher.peeks[0].done():
            _send_peeked(watcher.channel, watcher.peeks.pop(0))

    def _update(self, watcher: _Watcher, *, is_last: bool) -> None:
        job = self._supervisor.job
        update = watcher.cursor.advance(job.description, job.status, self._recorder.facts, is_last=is_last)
        if watcher.events is None:
            update.cells = cell_files.export() if update.is_first else {}
        else:
            update.events, update.outcome = list(watcher.events), self._outcome if is_last else None
            watcher.events.clear()
        segment, inside = updates.dump(update)
        with segment:
            for start in range(0, len(inside), MOST_FDS):
                send_or_drop(watcher.channel, (updates.SEGMENTS,), inside[start : start + MOST_FDS])
            send_or_drop(watcher.channel, (updates.UPDATE, updates.VERSION), [segment])

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._recorder.close()  # whoever hears of the end may resume at once
        if self._entry is not None:
            with contextlib.closing(self._entry):
                self._accept(self._entry)  # without a folder, they could not find out how it has ended
        for watcher in self._watchers:
            with contextlib.closing(watcher.channel):
                if not watcher.channel.ended and not watcher.channel.hung_up():
                    self._update(watcher, is_last=True)


def _send_peeked(channel: Channel, peek: Future[Segment | None]) -> None:
    if (error := peek.exception()) is not None or (segment := peek.result()) is None:
        return send_or_drop(channel, (updates.PEEKED, error and str(error)[:2000]), [])
    with segment:
        send_or_drop(channel, (updates.PEEKED, None), [segment])


def send_or_drop(channel: Channel, message: object, segments: list[Segment]) -> None:
    """These are a few bytes each, and a watcher gets only what it asks for. One whose socket is full is dropped."""
    frame = frame_of(message, len(segments))
    if not channel.ended and channel.write_some(frame, [each.fd for each in segments]) < len(frame):
        channel.close()
