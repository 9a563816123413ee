"""Runs one call of a function on fresh ranks: its attempts, what is saved of a failure, its result, and its end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbddp._protocol import messages
from nbddp._run.errors import WorkerError
from nbddp._run.status import State
from nbddp._supervisor import salvage, trackers
from nbddp._supervisor.decisions import liveness, sharding
from nbddp._supervisor.decisions.failures import Failure
from nbddp._supervisor.decisions.stopping import Stopping
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.plan import Plan
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.recording.result_writer import SentResult
from nbddp._supervisor.supervisor import LAUNCH, Ending, Supervisor
from nbddp._supervisor.watching.service import Service

_EXIT_WAIT = 10.0  # seconds for the ranks' exit handlers
_ABANDON_WAIT = 3.0  # and for those of a job that failed
_LOCALS_WAIT = 1.0  # seconds for a failed rank to copy its frames' variables

Verdict = tuple[State, str]  # with the outcome in words
UNTOUCHED = "The notebook's objects are as they were."
_TOO_EARLY = f"Stopped before the function had started. {UNTOUCHED}"
_UNAVERAGED = "Its last steps on rank 0 used gradients that were never averaged."


class RunRequest(NamedTuple):
    """All that a runner needs, beside the segment with the function. It can be sent to another process."""

    plan: Plan
    call: messages.Call
    log_to: Sequence[trackers.Target] = ()
    for_debugger: bool = False  # ask a rank that fails for its variables


@dataclass
class Outcome:
    """What the ranks sent back, still packed."""

    returned: dict[int, Reply[messages.Returned]] = field(default_factory=dict)
    with_weights: Reply[messages.Returned | messages.Salvaged] | None = None
    why_no_weights: str = "the run did not get far enough"
    failure: Failure | None = None
    frames: Reply[messages.Locals] | None = None  # of that failure
    error: Exception | None = None  # the supervisor's own, as when no rank can be started
    crash: Exception | None = None  # the same, if it was not foreseen
    eviction: str = ""  # why the scheduler has cut the job short, if it has


class Runner:
    """Leads a launch, a map or a sweep's trial, in whichever thread or process calls `run`."""

    def __init__(self, supervisor: Supervisor, request: RunRequest, payload: int) -> None:
        """`payload` is the descriptor of the segment that has the function."""
        self.outcome = Outcome()
        self.supervisor, self._status = supervisor, supervisor.status
        self._plan, self._call, self._log_to, self._for_debugger = request
        self._payload = payload
        self.service = Service(supervisor)
        supervisor.observers.add(self.service)

    @property
    def _interrupts(self) -> Interrupts:
        return self.supervisor.interrupts

    def run(self, on_end: Callable[[Outcome], object] = id) -> Outcome:
        """Run the job, store its result, end its ranks and close its observers.

        `on_end` is called while the ranks exit. A fault of nbddp's own fails the job, and is the outcome's `error`.
        """
        supervisor = self.supervisor
        with contextlib.closing(supervisor.observers):
            try:
                supervisor.end(*self._store(self._review(self._attempts())))
                on_end(self.outcome)
                self._let_ranks_exit()
            except Exception as error:
                self.outcome.error = self.outcome.crash = error
                supervisor.crashed(error)
            finally:
                self._release()
        return self.outcome

    def _review(self, verdict: Verdict) -> Verdict:
        """For a subclass to change how the job has ended, before that is stored."""
        return verdict

    def _release(self) -> None:
        """Kill the ranks that are left, and free their GPUs and the folder."""
        self.supervisor.end_ranks()
        self._plan.options.claim.release()
        self.supervisor.recorder.close()

    def _attempts(self) -> Verdict:
        try:
            self.supervisor.track(self._log_to, apart="sweep" in self.supervisor.recorder.facts)
            while (verdict := self._attempt()) is None:
                self._plan = self._plan._replace(restarts=self._plan.restarts + 1)
                self._status.restart()
        except KeyboardInterrupt:
            return "stopped", _TOO_EARLY
        except Exception as error:
            self.outcome.error = error
            return "failed", f"{type(error).__name__}: {error}"
        return verdict

    def _attempt(self) -> Verdict | None:
        """Start ranks, and watch them to the end. None asks for another attempt."""
        supervisor = self.supervisor
        supervisor.recorder.begin_attempt(self._plan.options)
        supervisor.attach(supervisor.start_ranks(self._plan))
        supervisor.group.send(self._call, range(len(self._status.ranks)), self._payload)
        ending = supervisor.watch(LAUNCH)
        verdict = None if self._queues_again(ending) else self._judge(ending)
        if verdict is not None and verdict[0] != "finished" and supervisor.eviction is not None:
            self.outcome.eviction = supervisor.eviction.why
        if verdict is None:
            self._abandon()
            supervisor.end_ranks()
            supervisor.release()
        return verdict

    def _may_restart(self) -> bool:
        plan, eviction = self._plan, self.supervisor.eviction
        return plan.restarts < plan.max_restarts and not self._interrupts.count and not (eviction and eviction.is_final)

    def _has_checkpoint(self) -> bool:
        return self._status.folder is not None and self._status.folder.checkpoints.last.exists()

    def _note_restart(self, cause: str) -> None:
        plan, origin = self._plan, "last checkpoint" if self._has_checkpoint() else "start"
        self.supervisor.observers.note(
            f"Restart {plan.restarts + 1} of {plan.max_restarts}, from the {origin}, since {cause}"
        )

    def _queues_again(self, ending: Ending) -> bool:
        """Whether a job that was stopped because its nodes are being taken away goes on elsewhere."""
        eviction = ending.stopping and ending.stopping.eviction
        has_finished = all(view.state == "finished" for view in self._status.ranks)
        if not eviction or ending.failure is not None or has_finished or not self._may_restart():
            return False
        if eviction.is_time_limit and not self._has_checkpoint():
            self.supervisor.observers.note(
                "The run has saved no checkpoint, so it would only get as far again, and is not restarted. "
                "Call nbddp.save and nbddp.restore in it, or ask for more time."
            )
            return False
        self._note_restart(eviction.why)
        return True

    def _judge(self, ending: Ending) -> Verdict | None:
        outcome, returned = self.outcome, self.supervisor.group.replies(messages.Returned)
        is_sound = not self._status.ranks[0].is_unaveraged
        if ending.how == "killed":
            outcome.why_no_weights = "the ranks were killed"
            return "stopped", f"{ending.detail} {UNTOUCHED}"
        if ending.how == "too early":
            return "stopped", _TOO_EARLY
        if ending.failure is not None:
            return self._after_failure(ending.failure, ending.stopping)
        holds_shards = bool(self.supervisor.group.replies(messages.HoldsShards))
        if holds_shards and ending.how == "stuck":
            outcome.why_no_weights = "they are sharded over ranks that had to be killed"
            return "stopped", f"{ending.detail} {UNTOUCHED}"
        if holds_shards:
            return self._join_shards(ending)
        if ending.how == "stuck" and 0 in returned and is_sound:
            outcome.returned, outcome.with_weights = returned, returned[0]
            return "stopped", ending.detail
        if ending.how == "stuck":
            kept = " run.weights has the weights." if self._salvage() else ""
            return "stopped", f"{ending.detail} {UNTOUCHED}{kept}"
        if ending.stopping is not None and not is_sound and not (returned := self._repaired()):
            kept = " run.weights has another rank's weights." if self._salvage() else ""
            return "stopped", f"{ending.stopping.report()} {_UNAVERAGED} {UNTOUCHED}{kept}"
        return self._accept(returned, ending.stopping)

    def _accept(self, returned: dict[int, Reply[messages.Returned]], stopping: Stopping | None) -> Verdict:
        self.outcome.returned, self.outcome.with_weights = returned, returned[0]
        self.supervisor.group.send(messages.Exit())
        if stopping is None:
            return "finished", ""
        all_finished = all(view.state == "finished" for view in self._status.ranks)
        return ("finished" if all_finished else "stopped"), stopping.report()

    def _join_shards(self, ending: Ending) -> Verdict:
        """Have the sharded models made whole, now that no rank is in the job's own collectives."""
        supervisor, views, stopping = self.supervisor, self._status.ranks, ending.stopping
        has_group = all(each.message.has_group for each in supervisor.group.replies(messages.HoldsShards).values())
        is_broken = stopping is not None and stopping.unblocked
        regroup = is_broken or not has_group or sharding.may_have_a_collective_pending(views)
        returned = self._returned_again(messages.JoinShards(regroup))
        report = "" if stopping is None else f"{stopping.report()} "
        if not returned or isinstance(returned[0].message, messages.HoldsShards):
            why = str(returned[0].message.value) if returned else self._why_unanswered()
            self.outcome.why_no_weights = why = f"the model's shards could not be joined, since {why}"
            text = f"{report}{why[0].upper()}{why[1:]}. {UNTOUCHED}"
            if stopping is not None or self._interrupts.count:
                return "stopped", text
            self.outcome.error = WorkerError(text)
            return "failed", text
        if (flaw := sharding.why_shards_disagree(views)) is not None:
            self.outcome.with_weights = returned[0]
            return "stopped", f"{report}The shards do not agree: {flaw}. {UNTOUCHED} run.weights has them even so."
        return self._accept(returned, stopping)

    def _why_unanswered(self) -> str:
        if (failure := self.supervisor.failures.first(settled=True)) is not None:
            return failure.summary
        return "the ranks were killed" if self._interrupts.count > 1 else "the ranks did not answer"

    def _repaired(self) -> dict[int, Reply[messages.Returned]]:
        """What the ranks return once they have a sound rank's state. Empty if that cannot be had."""
        if (source := liveness.first_sound(self._status.ranks)) is None:
            self.supervisor.group.take(messages.Returned)
            return {}
        return self._returned_again(messages.Repair(source))

    def _returned_again(self, order: messages.Order) -> dict[int, Reply[messages.Returned]]:
        """All ranks' answers to an order that replaces their results. Empty if one fails or falls silent."""
        group = self.supervisor.group
        group.take(messages.Returned)
        group.send(order)
        for _ in self.supervisor.ticks_while_working():
            if len(returned := group.replies(messages.Returned)) == group.ranks.size:
                return returned
            if self.supervisor.failures or self._interrupts.count > 1:
                break
        return {}

    def _after_failure(self, failure: Failure, stopping: Stopping | None) -> Verdict | None:
        group = self.supervisor.group
        if self._may_restart() and not failure.is_a_mistake:
            self._note_restart(failure.summary)
            return None
        has_frames, interrupts = failure.raised is not None and self._for_debugger, self._interrupts.count
        if has_frames:
            group.send(messages.SendLocals(), [failure.rank])
        self._salvage()
        if has_frames:
            for _ in self.supervisor.ticks(_LOCALS_WAIT):
                self.outcome.frames = group.replies(messages.Locals).get(failure.rank)
                if self.outcome.frames or failure.rank not in group.ranks.alive or self._interrupts.count > interrupts:
                    break
        if stopping is not None and stopping.unblocked:
            return "stopped", f"Stopped, but then {failure.summary}. {UNTOUCHED}"
        self.outcome.failure = failure
        return "failed", failure.summary

    def _salvage(self) -> bool:
        """Keep the weights of a run that will not finish. Says whether a rank answered."""
        if not self._call.sends_back and not self._call.stores:
            return False
        returned = {} if self._status.ranks[0].is_unaveraged else self.supervisor.group.replies(messages.Returned)
        if self.supervisor.group.replies(messages.HoldsShards):
            returned = {}
        self.outcome.with_weights = returned.get(0) or salvage.weights(self.supervisor, stores=self._call.stores)
        self.outcome.why_no_weights = "no rank still held them"
        return self.outcome.with_weights is not None

    def _let_ranks_exit(self) -> None:
        """Wait for the exit handlers of the ranks that can run them."""
        if len(self.outcome.returned) == len(self._status.ranks):
            self._await_exits()
            self.supervisor.group.ranks.preload(self.outcome.returned[0].message.imported)
        elif self.supervisor.has_ranks and self._interrupts.count < 2:
            self._abandon()

    def _store(self, verdict: Verdict) -> Verdict:
        """Write the result and the error to the folder. A job that is to store its result finishes only by that."""
        (state, text), outcome, recorder = verdict, self.outcome, self.supervisor.recorder
        if self._call.stores and (error := recorder.store_result(self._sent_result(), state)) is not None:
            if state == "finished":
                outcome.error = error
                state, text = "failed", str(error)
            self.supervisor.observers.note(str(error))
        recorder.store_error(outcome.failure, outcome.error)
        return state, text

    def _sent_result(self) -> SentResult:
        outcome = self.outcome
        if not self.supervisor.has_ranks:
            return SentResult({}, outcome.why_no_weights)
        values = self.supervisor.group.replies(messages.StoredValue)
        states = self.supervisor.group.replies(messages.StoredStates)
        source = -1 if outcome.with_weights is None else outcome.with_weights.rank
        return SentResult({rank: values[rank] for rank in outcome.returned}, states.get(source, outcome.why_no_weights))

    def _await_exits(self) -> None:
        interrupts = min(1, self._interrupts.count)
        for _ in self.supervisor.ticks(_EXIT_WAIT):
            if not self.supervisor.group.ranks.alive or self._interrupts.count > interrupts:
                return
        self.supervisor.observers.note(
            f"A thread or an exit handler kept a rank alive for {_EXIT_WAIT:.0f} s after the function had returned, "
            "so it was killed. Close loggers and join threads before returning."
        )

    def _abandon(self) -> None:
        """As in a script that fails, the ranks' files are flushed and their exit handlers run."""
        group, views, interrupts = self.supervisor.group, self._status.ranks, self._interrupts.count
        has_begun = any(view.heartbeat is not None for view in views)
        able = {rank for rank in group.ranks.alive if has_begun and not views[rank].dump}
        group.send(messages.Abandon(), able)
        for _ in self.supervisor.ticks(_ABANDON_WAIT):
            if able.isdisjoint(group.ranks.alive) or self._interrupts.count > interrupts:
                break

    def close(self) -> None:
        """Close the outcome's segments."""
        self.supervisor.end_ranks()
        self.supervisor.release()
