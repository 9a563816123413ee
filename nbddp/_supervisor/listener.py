"""Sorts what the ranks send: into the status, to the observers, or among the replies and failures."""

from __future__ import annotations

import math
from collections import deque

from nbddp._cluster.base import Event
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._supervisor.decisions.alerts import Alerts
from nbddp._supervisor.decisions.attendance import Attendance
from nbddp._supervisor.decisions.failures import Failures
from nbddp._supervisor.decisions.mistakes import Mistakes
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observers
from nbddp._supervisor.prompts import Prompts
from nbddp._supervisor.rank_group import RankGroup, Reply
from nbddp._transfer.memory.segment import Segment


class Listener:
    def __init__(self, group: RankGroup, job: Job, observers: Observers, interrupts: Interrupts) -> None:
        size, clock = job.description.size, job.status.clock
        self.failures = Failures(group.ranks, job)
        self.prompts = Prompts(size, interrupts, clock, observers)
        self.requests: deque[Reply[messages.FolderRequest]] = deque()  # their segments are the taker's to close
        self.peeked: deque[Reply[messages.Peeked]] = deque()  # and these too
        self.questions: deque[tuple[int, messages.Ask]] = deque()
        self.worked_at = -math.inf
        self._group = group
        self._status, self._shown = job.status, job.description.shown
        self._observers = observers
        self._interrupts = interrupts
        self._alerts = Alerts(size, self._shown, clock)
        self._mistakes = Mistakes(size)
        self._attendance = Attendance(job.status.ranks)

    def hear(self, events: list[Event]) -> None:
        for rank, message, fd in events:
            segment = None if fd is None else Segment(fd)
            if self._note_progress(rank, message) or self._pass_on(rank, message):
                continue
            log.debug("from rank %d: %s", rank, type(message).__name__)
            if isinstance(message, messages.FolderRequest):
                self.requests.append(Reply(rank, message, segment))
                continue
            if isinstance(message, messages.Peeked):
                self.peeked.append(Reply(rank, message, segment))
                continue
            self._group.hold(segment)
            if isinstance(message, messages.Raised):
                self.failures.add_error(Reply(rank, message, segment))
            elif isinstance(message, messages.RankExited):
                self.failures.add_death(message)
            else:
                self._group.add(Reply(rank, message, segment))

    def answer_roll_calls(self) -> None:
        for rank, answer in self._attendance.answers(has_failed=bool(self.failures)).items():
            self._group.send(answer, [rank])

    def _note_progress(self, rank: int, message: messages.FromRank) -> bool:
        view = self._status.ranks[rank]
        match message:
            case messages.Heartbeat():
                if view.is_running:
                    view.hear(message)
            case messages.Progress(bars, metrics):
                view.note_progress()
                self._status.add_progress(rank, bars, metrics)
                self._observers.tell(lambda each: each.metrics(rank, metrics))
            case messages.Output("stack", text):
                view.read_dump(text)
            case messages.Done():
                log.debug("rank %d has %s, after %d steps", rank, message.how, message.heartbeat.iterations)
                view.end(message)
            case messages.Working():
                self.worked_at = self._status.clock()
            case messages.LastStep(is_sound):
                view.note_last_step(is_sound)
            case messages.Inspection():
                view.note_inspection(message)
            case messages.Prompt():
                self.prompts.waiting[rank] = message
                view.note_prompt(True)
            case messages.Ask():
                view.note_progress()
                self.questions.append((rank, message))
            case messages.RollCall():
                view.note_progress()
                self._attendance.hear(rank, message)
            case messages.Quit():
                self._interrupts.insist(1)
                self._group.send(messages.Answer(), [rank])
            case _:
                return False
        return True

    def _pass_on(self, rank: int, message: messages.FromRank) -> bool:
        tell = self._observers.tell
        match message:
            case messages.Output(stream, text):
                self._status.ranks[rank].note_progress()
                self._add_output(rank, text)
                if stream == "stderr":
                    self._alerts.hear_stderr(rank, text)
                if rank in self._shown:
                    tell(lambda each: each.write(rank, stream, text))
            case messages.Alert(key, text):
                self._add_output(rank, text)
                if not self._alerts.hear(rank, key, text):
                    tell(lambda each: each.write(rank, "stderr", text))
            case messages.Show() as output:
                tell(lambda each: each.show(rank, output))
                self._group.send(messages.Answer(), [rank])
            case messages.Png() as image:
                self._status.ranks[rank].note_progress()
                tell(lambda each: each.png(image))
            case messages.Rewind(times) if rank == 0:
                tell(lambda each: each.rewind(times))  # now, in order with the images
                return False  # it is a request too
            case messages.LogRecord() as record:
                tell(lambda each: each.log_record(record))
            case messages.DrawnTo() as drawn:
                tell(lambda each: each.drawn_to(drawn))
            case messages.Note(text):
                self._observers.note(text)
            case messages.Evidence():
                self._judge(rank, message)
            case _:
                return False
        return True

    def _judge(self, rank: int, evidence: messages.Evidence) -> None:
        if (found := self._mistakes.hear(rank, evidence)) is None:
            return
        if found.is_error:
            self.failures.add_mistake(found.text)
        else:
            self._observers.note(found.text)

    def _add_output(self, rank: int, text: str) -> None:
        self._status.add_output(rank, text)
        self._observers.tell(lambda each: each.output(rank, text))

    def say_alerts(self, *, last: bool = False) -> None:
        if text := "".join(self._alerts.due(last=last)):
            self._observers.tell(lambda each: each.write(None, "stderr", text))
