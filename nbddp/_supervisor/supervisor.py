"""Listens to the ranks while a job runs, and records their progress, their replies and their failures."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from nbddp._cluster.base import Event, Ranks
from nbddp._kernel.capture import log_records
from nbddp._protocol import messages
from nbddp._protocol.start_method import uses_exec
from nbddp._run import rank_status
from nbddp._run.run import RunState
from nbddp._supervisor.alerts import Alerts
from nbddp._supervisor.failures import Failures
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.mistakes import Mistakes
from nbddp._supervisor.prompts import Prompts
from nbddp._supervisor.recorder import Recorder
from nbddp._supervisor.reply import Reply
from nbddp._transfer.memory.segment import Segment

TICK = 0.1
SILENCE = 120.0  # seconds
_CHATTY = 20  # reads of output in a row, after which the pipes may fill a little between reads


class Watcher(Protocol):
    """The display. It reads the run's state when it is refreshed."""

    def refresh(self, *, at_once: bool = False) -> None: ...

    def write(self, rank: int | None, stream: str, text: str) -> None: ...

    def note(self, text: str) -> None: ...

    def remark(self, text: str) -> None: ...

    def show(self, rank: int, output: messages.Show) -> None: ...

    def close(self) -> None: ...


class Supervisor:
    def __init__(
        self, ranks: Ranks, state: RunState, watcher: Watcher, interrupts: Interrupts, recorder: Recorder
    ) -> None:
        self.ranks = ranks
        self.state = state
        self.watcher = watcher
        self._recorder = recorder
        self._for_the_recorder: list[Reply] = []
        self.failures = Failures(ranks, state)
        self._replies: list[Reply] = []
        self._segments = contextlib.ExitStack()
        self._alerts = Alerts(ranks.size, state.shown)
        self._mistakes = Mistakes(ranks.size)
        self._prompts = Prompts(ranks.size, interrupts)
        self._interrupts = interrupts
        self._chatter = 0
        self._worked_at = 0.0
        self._note_progress()

    def close(self) -> None:
        self._segments.close()
        self._for_the_recorder.clear()

    def listen(self, timeout: float = TICK) -> None:
        if self._chatter > _CHATTY:
            time.sleep(0.002)  # waking for each line would take a core from the ranks
        events = self.ranks.poll(timeout)
        self._chatter = self._chatter + 1 if any(type(each.message) is messages.Output for each in events) else 0
        self.record(events)
        while self._for_the_recorder:
            self.record(self.ranks.poll(0))  # all that the other ranks logged before a save must be on disk first
            asker, request, segment = self._for_the_recorder.pop(0)
            with segment or contextlib.nullcontext():
                self._recorder.answer(request, segment, functools.partial(self.ranks.send, asker))
            self._note_progress()
        self.say_alerts()
        self._watch_for_a_hang()
        self.watcher.refresh()
        if not self.failures and (rank := self._prompts.next_rank()) is not None:
            self.watcher.refresh(at_once=True)  # it stands still until the answer
            self.ranks.send(rank, self._prompts.ask(rank))
            self.state.ranks[rank].is_at_a_prompt = False
            self._note_progress()

    def record(self, events: list[Event]) -> None:
        for rank, message, fd in events:
            if isinstance(message, (messages.AskStanding, messages.Store, messages.Fetch)):
                self._for_the_recorder.append(Reply(rank, message, None if fd is None else Segment(fd)))
                continue
            segment = None if fd is None else self._segments.enter_context(Segment(fd))
            if self._record_progress(rank, message):
                continue
            if isinstance(message, (messages.Raised, messages.RankExited)):
                self.failures.add(Reply(rank, message, segment))
            else:
                self._replies.append(Reply(rank, message, segment))

    def _record_progress(self, rank: int, message: Any) -> bool:
        state, view = self.state, self.state.ranks[rank]
        match message:
            case messages.Output("stack", text):
                view.read_dump(text)
            case messages.Output(stream, text):
                view.moved = time.monotonic()
                state.add_output(rank, text)
                self._recorder.add_output(rank, text)
                if stream == "stderr":
                    self._alerts.hear_stderr(rank, text)
                if rank in state.shown:
                    self.watcher.write(rank, stream, text)
            case messages.Alert(key, text):
                state.add_output(rank, text)
                self._recorder.add_output(rank, text)
                if not self._alerts.hear(rank, key, text):
                    self.watcher.write(rank, "stderr", text)
            case messages.Show():
                self.watcher.show(rank, message)
                self.ranks.send(rank, messages.Answer())
            case messages.LogRecord():
                log_records.hand_over(message)
            case messages.Note(text):
                self.watcher.note(text)
            case messages.Progress(bars, metrics):
                view.moved = time.monotonic()
                state.add_progress(rank, bars, metrics)
                self._recorder.add_metrics(rank, metrics)
            case messages.Rewind(times):
                if rank == 0:
                    self._recorder.rewind(times)
            case messages.Heartbeat() if view.is_running:
                view.hear(message)
            case messages.Heartbeat():
                pass
            case messages.Done():
                view.end(message)
            case messages.Working():
                self._worked_at = time.monotonic()
            case messages.LastStep(is_queued):
                view.is_unaveraged, view.step_checked = is_queued, time.monotonic()
            case messages.Inspection():
                view.inspection = message
            case messages.Prompt():
                self._prompts.waiting[rank], view.is_at_a_prompt = message, True
            case messages.Quit():
                self._interrupts.count = self._interrupts.count or 1
                self.ranks.send(rank, messages.Answer())
            case messages.Evidence():
                if warning := self._mistakes.hear(rank, message):
                    self.watcher.note(warning)
            case _:
                return False
        return True

    def say_alerts(self, *, last: bool = False) -> None:
        for text in self._alerts.due(last=last):
            self.watcher.write(None, "stderr", text)

    def _note_progress(self) -> None:
        for view in self.state.ranks:
            view.moved = view.heard = time.monotonic()

    def _watch_for_a_hang(self) -> None:
        views = self.state.ranks
        self.send(messages.Inspect(), rank_status.to_inspect(views))
        still = rank_status.still_for(views)
        hangs = rank_status.seem_to_hang(views, start_slowly=uses_exec() or self.state.gpus is not None)
        if not hangs or self._prompts.waiting:
            self.state.hang = None
        elif rank_status.are_mismatched(views):
            where = f"{rank_status.MISMATCH}: {rank_status.whereabouts(views)}"
            self.state.hang = f"No progress for {still:.0f} s. {where}. {rank_status.MISMATCH_ADVICE}"
        else:
            self.state.hang = f"No progress for {still:.0f} s: {rank_status.whereabouts(views)}."

    def replies(self, kind: type) -> dict[int, Reply]:
        return {reply.rank: reply for reply in self._replies if isinstance(reply.message, kind)}

    def take(self, kind: type) -> dict[int, Reply]:
        replies = self.replies(kind)
        self._replies = [reply for reply in self._replies if not isinstance(reply.message, kind)]
        return replies

    def send(self, message: object, ranks: Iterable[int] | None = None) -> None:
        for rank in list(self.ranks.alive if ranks is None else ranks):
            self.ranks.send(rank, message)

    def ticks(self, seconds: float) -> Iterator[None]:
        """Listen until the caller stops iterating, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            yield
            if (left := deadline - time.monotonic()) <= 0:
                return
            self.listen(min(TICK, left))

    def ticks_while_working(self) -> Iterator[None]:
        """Listen until the caller stops iterating, or no rank has got further for a long time."""
        self._worked_at = time.monotonic()
        for _ in self.ticks(math.inf):
            if time.monotonic() > self._worked_at + SILENCE:
                return
            yield

    def log_error(self, failure: Reply) -> None:
        self._recorder.add_error(self.failures.log_text(failure))
