"""The one loop that watches ranks, for launches, cells and runs in the background.

    ranks ── messages ──> Listener ──> Status ──> observers: the display, the recorders, the trackers
      ^                      └──> replies, failures
      └────── orders ───── Supervisor.watch, under a Policy

It never waits for one rank, and it knows the time only from the status's clock.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from nbddp._cluster.base import Eviction, Ranks, Transfer
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._protocol.start_method import uses_exec
from nbddp._run import places
from nbddp._run.job import Job
from nbddp._run.status import State
from nbddp._supervisor import start
from nbddp._supervisor.ahead import RanksAhead
from nbddp._supervisor.decisions import liveness
from nbddp._supervisor.decisions.failures import Failure, Failures
from nbddp._supervisor.decisions.stopping import Stopping
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.listener import Listener
from nbddp._supervisor.observers import Observer, Observers
from nbddp._supervisor.peeking import Peeks
from nbddp._supervisor.plan import FolderOptions, Plan
from nbddp._supervisor.rank_group import RankGroup
from nbddp._supervisor.recording.image_recorder import ImageRecorder
from nbddp._supervisor.recording.recorder import Recorder
from nbddp._supervisor.trackers import Target, sinks
from nbddp._supervisor.trackers.tracking import Tracking
from nbddp._transfer.memory.segment import Segment

TICK = 0.1
SILENCE = 120.0  # seconds
_TRANSFER_BAR = -3  # no other bar has this id
_CHATTY = 20  # reads of output in a row, after which the pipes may fill a little between reads


class Policy(NamedTuple):
    last_word: type[messages.Returned | messages.Ended]  # of each rank
    keeps_ranks: bool  # so after a failure the others are stopped and waited for


LAUNCH = Policy(messages.Returned, keeps_ranks=False)
CELL = Policy(messages.Ended, keeps_ranks=True)


class Ending(NamedTuple):
    # "answered": all ranks have sent their last word. "killed": by a second interrupt. "stuck": no force stops a rank.
    how: Literal["answered", "failed", "killed", "stuck", "too early"]
    failure: Failure | None = None
    stopping: Stopping | None = None
    detail: str = ""


class Supervisor:
    group: RankGroup  # from `attach` on
    _listener: Listener

    def __init__(self, job: Job, interrupts: Interrupts, *observers: Observer) -> None:
        self.job, self.status = job, job.status
        self.interrupts = interrupts
        self.observers = Observers(*observers)
        self.recorder = Recorder(job, self.observers.note)
        self.observers.add(self.recorder)
        self._images = ImageRecorder(self.status, self.recorder.folder, self.observers)
        self.observers.add(self._images)
        self._peeks = Peeks()
        self.ahead = RanksAhead()
        self.answerer: Callable[[int, Any], Any] | None = None  # gets a rank and its question
        self.has_ranks = False
        self.last_failure = ""
        self.eviction: Eviction | None = None  # of the ranks that are attached
        self._transfer: Transfer | None = None
        self._chatter = 0

    @property
    def failures(self) -> Failures:
        return self._listener.failures

    def sending(self) -> None:
        self.status.enter("sending")
        self.observers.refresh()

    def packed(self) -> None:
        self.status.enter("starting")

    def waiting(self, why: str | None) -> None:
        """While there are no ranks yet."""
        self.interrupts.check()
        self.status.set_hang(why)
        self.observers.refresh()

    def open_folder(self, asked: FolderOptions) -> int | None:
        """Take the job's folder, if it is to have one. Gives the seed of the run that is resumed."""
        resumed = self.recorder.open(asked)
        self._images.open(asked)
        if asked.overwrite and self.status.folder is not None:
            sinks.clear(self.status.folder.path)
        return resumed

    def set_seed(self, seed: int) -> None:
        self.status.set_seed(seed)

    def track(self, targets: Sequence[Target], *, apart: bool = False) -> None:
        """Before the ranks are attached. With `apart`, as for a sweep's trial, the job does not log into the notebook's
        SummaryWriter or wandb run, but into one of its own beside that."""
        if targets:
            folder, note = self.recorder.folder, self.observers.note
            self.observers.add(
                Tracking(
                    self.job,
                    targets,
                    apart=apart,
                    folder=folder,
                    params=self._params,
                    note=note,
                    interrupts=self._count_interrupts,
                )
            )

    def _params(self) -> dict[str, Any]:
        return dict(self.recorder.facts.get("params") or {})

    def _count_interrupts(self) -> int:
        return self.interrupts.count

    def peek(self) -> Future[Segment | None]:
        """Any thread may call. Gives the weights between two steps, or None once the job is over.

        The segment is for `peeking.result_of`, and the caller's to close. A RuntimeError says why there is none.
        """
        return self._peeks.request()

    def start_ranks(self, plan: Plan) -> Ranks:
        log.debug("starting %s for %s, over %s", plan.options.where, self.job.description.title, plan.options.backend)
        ranks = self.ahead.take(plan) or start.start_ranks(plan, self.waiting)
        for note in start.notes_on(plan, ranks):
            self.observers.note(note)
        self.status.set_hang(None)
        return ranks

    def attach(self, ranks: Ranks) -> None:
        self.group = RankGroup(ranks)
        self._listener = Listener(self.group, self.job, self.observers, self.interrupts)
        self.has_ranks, self.eviction = True, None
        self.observers.tell(lambda each: each.attempt())
        self._note_progress()

    def watch(self, policy: Policy) -> Ending:
        """The ranks have been sent their job. Listen until it has ended, one way or another."""
        self.status.enter("running")
        ending = self._watch(policy)
        log.debug("the job has ended: %s %s", ending.how, ending.failure.summary if ending.failure else ending.detail)
        return ending

    def _watch(self, policy: Policy) -> Ending:
        failure: Failure | None = None
        stopping: Stopping | None = None
        views, is_sending, stopped_at = self.status.ranks, True, math.inf
        self._note_conditions()
        while True:
            is_sending &= self._transfer is not None and self._transfer.is_outgoing
            answered = self.group.replies(policy.last_word)
            for rank in answered:
                views[rank].end_as("finished")  # a push runs no code
            is_over = len(answered) == len(views)
            if is_over and not policy.keeps_ranks and self.failures.mistake is None:
                return Ending("answered", None, stopping)
            if failure is None and (failure := self._first_failure(settled=is_over)) is not None and policy.keeps_ranks:
                stopping = stopping or Stopping(self.group, self.job, hold=False)
                stopping.after_failure()
            if self.interrupts.count > 1:
                return Ending("killed", failure, stopping, "The ranks were killed at the second interrupt.")
            if failure is not None and (not policy.keeps_ranks or self.failures.fatal() is not None):
                return Ending("failed", failure, stopping)
            if is_over:
                return Ending("answered", failure, stopping)
            if self.interrupts.count and is_sending and not policy.keeps_ranks:
                return Ending("too early")
            if self.interrupts.count:
                stopping = stopping or Stopping(self.group, self.job)
            elif self.eviction is not None and self.eviction.seconds > 0 and stopping is None and not self.failures:
                self.observers.note(f"{self.eviction.why} The run stops between two steps.")
                stopping = Stopping(self.group, self.job, eviction=self.eviction)
            if stopping is not None:
                if self._transfer is not None:
                    stopping.postpone()
                stopped_at = min(stopped_at, self.status.clock())
                stopping.advance()
                if stopping.too_early and not policy.keeps_ranks:
                    return Ending("too early", None, stopping)
                is_packing = not policy.keeps_ranks and not views[0].is_running and 0 not in answered
                if (why := stopping.defeat()) is not None and not is_packing:  # rank 0's results are worth the wait
                    return Ending("stuck", failure, stopping, why)
                if self._is_silent_since(max([stopped_at, *(view.moved for view in views if not view.is_running)])):
                    silent = places.name_ranks([rank for rank in range(len(views)) if rank not in answered])
                    why = f"Nothing came from {silent} for {SILENCE:.0f} s, so all were killed."
                    return Ending("stuck", failure, stopping, why)
            self._peeks.ask(self.group)
            self._listen(TICK)

    def _first_failure(self, *, settled: bool) -> Failure | None:
        if (failure := self.failures.first(settled=settled)) is not None:
            self.last_failure = failure.summary
            self.observers.tell(lambda each: each.failure(failure.text))
        return failure

    def ticks(self, seconds: float = math.inf) -> Iterator[None]:
        """For the waits after `watch`: listen until the caller stops iterating, or the time is up."""
        deadline = self.status.clock() + seconds
        while True:
            yield
            if (left := deadline - self.status.clock()) <= 0:
                return
            self._listen(min(TICK, left))

    def ticks_while_working(self) -> Iterator[None]:
        """The same, until no rank has got further for a long time."""
        began = self.status.clock()
        for _ in self.ticks():
            if self._is_silent_since(began):
                return
            yield

    def _is_silent_since(self, moment: float) -> bool:
        return self.status.clock() > max(moment, self._listener.worked_at) + SILENCE

    def _listen(self, timeout: float) -> None:
        listener, ranks, views = self._listener, self.group.ranks, self.status.ranks
        if self._chatter > _CHATTY:
            time.sleep(0.002)  # waking for each line would take a core from the ranks
        events = ranks.poll(timeout)
        self._chatter = self._chatter + 1 if any(type(each.message) is messages.Output for each in events) else 0
        listener.hear(events)
        self._note_conditions()
        while listener.requests:
            asker, request, segment = listener.requests.popleft()
            if isinstance(request, messages.Store):
                listener.hear(ranks.poll(0))  # all that the other ranks logged before a save must be on disk first
            with segment or contextlib.nullcontext():
                self.recorder.answer(asker, request, segment, functools.partial(ranks.send, asker))
            self._note_progress()
        while listener.peeked:
            self._peeks.answer(listener.peeked.popleft(), self.recorder.place)
        self._answer_questions()
        listener.answer_roll_calls()
        listener.say_alerts()
        self.group.send(messages.Inspect(), liveness.to_inspect(views))
        slowly = uses_exec() or self.job.description.gpus is not None
        self.status.set_hang(None if listener.prompts.waiting else liveness.hang_notice(views, start_slowly=slowly))
        self.observers.refresh()
        if not self.failures and (rank := listener.prompts.next_rank()) is not None:
            self.observers.tell(lambda each: each.refresh(at_once=True))  # it stands still until the answer
            self.group.send(listener.prompts.ask(rank), [rank])
            views[rank].note_prompt(False)
            self._note_progress()

    def _note_conditions(self) -> None:
        """On a cluster: the time that is left, and a large transfer, which is no hang."""
        status = self.status
        allocation, self.eviction, self._transfer = self.group.ranks.conditions()
        status.set_allocation(allocation)
        if self._transfer is not None:
            nodes, is_outgoing, done, total = self._transfer
            label = f"{'sending to' if is_outgoing else 'receiving from'} {nodes}"
            stats = f"{done / 2**20:,.0f} of {total / 2**20:,.0f} MiB"
            status.add_progress(0, [messages.Bar(_TRANSFER_BAR, label, done, total, stats, leave=False)], ())
            self._listener.worked_at = status.clock()
            self._note_progress()
        elif _TRANSFER_BAR in status.bars:
            status.add_progress(0, [messages.Bar(_TRANSFER_BAR, "", 0, None, "", closed=True, leave=False)], ())

    def _answer_questions(self) -> None:
        while self._listener.questions and self.answerer is not None:
            rank, asked = self._listener.questions.popleft()
            try:
                answer = messages.Answer(self.answerer(rank, asked.question))
            except Exception as error:
                answer = messages.Answer(refusal=error)
            if asked.waits and rank in self.group.ranks.alive:
                self.group.ranks.send(rank, answer)

    def _note_progress(self) -> None:
        """The time that the supervisor itself took is no hang."""
        for view in self.status.ranks:
            view.note_progress(heard=True)

    def expect_no_progress(self) -> None:
        for view in self.status.ranks:
            view.end_as("finished")

    def end(self, state: State, outcome: str = "") -> None:
        log.debug("%s: %s. %s", self.job.description.title, state, outcome)
        self.status.bars.pop(_TRANSFER_BAR, None)
        self.status.end(state, outcome)
        self._peeks.end()

    def crashed(self, error: BaseException) -> None:
        """End the job for a fault of nbddp's own, so that the display and the folder say so."""
        self.end("failed", f"nbddp itself failed: {type(error).__name__}: {error}")
        self.recorder.failure("".join(traceback.format_exception(error)))

    def end_ranks(self) -> None:
        """Kill those that are left."""
        if self.has_ranks:
            self._listener.hear(self.group.ranks.close())
            self._answer_questions()
            self._listener.say_alerts(last=True)

    def release(self) -> None:
        """Let go of the ranks' replies. The ranks themselves stay as they are."""
        if self.has_ranks:
            self.has_ranks = False
            self._listener.say_alerts(last=True)
            self._listener.requests.clear()
            self.group.close()
