"""One call of a function on fresh ranks, from the first byte sent to the last process gone."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbddp._kernel import arguments
from nbddp._kernel.background import Background
from nbddp._kernel.capture import sending
from nbddp._kernel.cells import manager
from nbddp._kernel.options import FolderOptions, Options
from nbddp._kernel.returns import writeback
from nbddp._kernel.returns.post_mortem import PostMortem
from nbddp._kernel.returns.remote_errors import DEBUG_HINT, Interrupted
from nbddp._kernel.returns.results import Results, Sent
from nbddp._protocol import messages
from nbddp._run import rank_status
from nbddp._run import run as runs
from nbddp._run.run import Lost, Run, RunState
from nbddp._supervisor import salvage, start
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.recorder import Recorder
from nbddp._supervisor.reply import Reply
from nbddp._supervisor.stopping import Stopping
from nbddp._supervisor.supervisor import Supervisor, Watcher
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

_EXIT_WAIT = 10.0  # seconds for the ranks' exit handlers
_ABANDON_WAIT = 3.0  # and for those of a job that failed
_LOCALS_WAIT = 1.0  # seconds for a failed rank to copy its frames' variables

_Ending = tuple[runs.Status, str]  # with the outcome in words

_TOO_EARLY = "Stopped before the function had started."
_UNAVERAGED = "Its last steps on rank 0 used gradients that were never averaged."
_UNTOUCHED = "The notebook's objects are as they were."


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    pass_rank: bool,
    in_place: bool,
    bring_back: bool | Sequence[str],
    background: bool,
    folder: FolderOptions,
    max_restarts: int,
    watch: Callable[[RunState], Watcher],
) -> Run:
    roots = arguments.check_call(fn, args, kwargs, pass_rank=pass_rank)
    state = RunState(arguments.name_of(fn), options.where, options.size, options.seed or 0, options.gpus)
    state.in_background = background
    table = ObjectTable(in_kernel=True, watch=background and in_place)
    with Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
        cleanup.callback(table.clear)
        outbox = cleanup.enter_context(delta.Outbox(table))
        watcher, notes = watch(state), list[str]()
        with sending.showing_progress(state, outbox, watcher, interrupts), sending.notebook_lock:
            payload, span = sending.pack_call(outbox, table, fn, args, kwargs, roots, bring_back, notes)
            writeback.refuse_spread(payload.models)
            manager.refuse_older_values(entry.obj for entry in table.entries())
            recorder = Recorder(state, options, watcher.note)
            cleanup.callback(recorder.close)
            resumed = recorder.open(folder)
            seed = start.draw_seed(resumed if options.seed is None else options.seed)
            plan = start.Plan(options, seed, start.surroundings(options), outbox.imports, max_restarts)
        state.seed = plan.seed
        run = runs.begin(state)
        for note in (*notes, *start.opening_notes(options), *manager.notes_for_a_launch()):
            watcher.note(note)
        sent = Sent(messages.Call(span, pass_rank, in_place), payload, table, outbox.segment)
        stops = Interrupts(in_background=True) if background else interrupts
        job = Launch(plan, state, watcher, recorder, stops, sent, cleanup.pop_all())
        if background:
            stops.count = interrupts.count
            Background(job, state, watcher, stops).start()
            return run
        with contextlib.closing(watcher), contextlib.closing(job):
            job.supervise()
            error = job.conclude()
            job.wind_down()
    if error is not None:
        raise error
    if interrupts.count:
        raise Interrupted(state.outcome or "The job had just finished, and its results are in.", run)
    return run


class Launch:
    """`supervise` and `wind_down` deal with the ranks, in any thread. `load` and `conclude` deal with the notebook."""

    def __init__(
        self,
        plan: start.Plan,
        state: RunState,
        watcher: Watcher,
        recorder: Recorder,
        interrupts: Interrupts,
        sent: Sent,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._plan = plan
        self._state = state
        self._watcher = watcher
        self._recorder = recorder
        self._interrupts = interrupts
        self._sent = sent
        self._cleanup = cleanup
        self._results = Results(state, sent, plan.options, watcher.note)
        self._supervisor: Supervisor | None = None
        self._returned: dict[int, Reply] = {}
        self._with_weights: Reply | None = None
        self._failure: Reply | Exception | None = None

    def supervise(self) -> None:
        """Start the ranks, and watch them until the job has ended one way or another."""
        state = self._state
        try:
            while (ending := self._attempt()) is None:
                self._plan = self._plan._replace(restarts=self._plan.restarts + 1)
                state.restart()
            state.end(*ending)
        except KeyboardInterrupt:
            state.end("stopped", f"{_TOO_EARLY} {_UNTOUCHED}")
        except Exception as error:
            self._failure = error
            state.end("failed", f"{type(error).__name__}: {error}")

    def _attempt(self) -> _Ending | None:
        """None asks for another."""
        self._recorder.begin_attempt()
        ranks = start.start_ranks(self._plan, self._state, self._interrupts, self._watcher)
        supervisor = self._supervisor = Supervisor(ranks, self._state, self._watcher, self._interrupts, self._recorder)
        for rank in range(ranks.size):
            ranks.send(rank, self._sent.call, self._sent.segment.fd)
        self._state.phase = "running"
        if (ending := self._watch(supervisor)) is None:
            self._abandon(supervisor)
            self._end_ranks()
            supervisor.close()
            self._supervisor = None
        return ending

    def _watch(self, supervisor: Supervisor) -> _Ending | None:
        stopping = None
        while len(returned := supervisor.replies(messages.Returned)) < supervisor.ranks.size:
            if self._interrupts.count > 1:
                self._state.weights = Lost("the ranks were killed")
                return "stopped", f"The ranks were killed at the second interrupt. {_UNTOUCHED}"
            if (failure := supervisor.failures.first()) is not None:
                return self._after_failure(supervisor, failure, stopping)
            if self._interrupts.count:
                stopping = stopping or Stopping(supervisor)
                stopping.advance()
                if stopping.too_early:
                    return "stopped", f"{_TOO_EARLY} {_UNTOUCHED}"
                if (why := stopping.defeat()) is not None and 0 in returned and not self._state.ranks[0].is_unaveraged:
                    self._returned, self._with_weights = returned, returned[0]
                    return "stopped", why
                if why is not None and (self._state.ranks[0].is_running or 0 in returned):
                    self._salvage(supervisor, None)
                    kept = " run.weights has the weights." * (self._with_weights is not None)
                    return "stopped", f"{why} {_UNTOUCHED}{kept}"
            supervisor.listen()
        if stopping is not None and self._state.ranks[0].is_unaveraged and not (returned := self._repaired(supervisor)):
            self._salvage(supervisor, None)
            kept = " run.weights has another rank's weights." if self._with_weights is not None else ""
            return "stopped", f"{stopping.report()} {_UNAVERAGED} {_UNTOUCHED}{kept}"
        self._returned, self._with_weights = returned, returned[0]
        supervisor.send(messages.Exit())
        if stopping is None:
            return "finished", ""
        all_finished = all(view.state == "finished" for view in self._state.ranks)
        return ("finished" if all_finished else "stopped"), stopping.report()

    def _repaired(self, supervisor: Supervisor) -> dict[int, Reply]:
        """What the ranks return once they have a sound rank's state. Empty if that cannot be had."""
        supervisor.take(messages.Returned)
        if (source := rank_status.first_sound(self._state.ranks)) is not None:
            supervisor.send(messages.Repair(source))
            for _ in supervisor.ticks_while_working():
                if len(returned := supervisor.replies(messages.Returned)) == supervisor.ranks.size:
                    return returned
                if supervisor.failures or self._interrupts.count > 1:
                    break
        return {}

    def _after_failure(self, supervisor: Supervisor, failure: Reply, stopping: Stopping | None) -> _Ending | None:
        plan, summary = self._plan, supervisor.failures.summary_of(failure)
        supervisor.log_error(failure)
        if plan.restarts < plan.max_restarts and not self._interrupts.count:
            saved = self._state.folder is not None and self._state.folder.checkpoints.last.exists()
            origin = "last checkpoint" if saved else "start"
            self._watcher.note(
                f"Restart {plan.restarts + 1} of {plan.max_restarts}, from the {origin}, since {summary}"
            )
            return None
        self._salvage(supervisor, failure)
        if stopping is not None and stopping.unblocked:
            return "stopped", f"Stopped, but then {summary}. {_UNTOUCHED}"
        self._failure = failure
        return "failed", summary

    def _salvage(self, supervisor: Supervisor, failure: Reply | None) -> None:
        """Keep the weights of a run that will not finish, if a rank still has them, and the frames that failed."""
        self._state.weights, interrupts = Lost("no rank still held them"), self._interrupts.count
        has_frames = failure is not None and isinstance(failure.message, messages.Raised) and "IPython" in sys.modules
        if failure is not None and has_frames:
            supervisor.ranks.send(failure.rank, messages.SendLocals())
        returned = {} if self._state.ranks[0].is_unaveraged else supervisor.replies(messages.Returned)
        self._with_weights = returned.get(0) or salvage.weights(supervisor, self._interrupts)
        for _ in supervisor.ticks(_LOCALS_WAIT) if failure is not None and has_frames else ():
            is_gone = failure is not None and failure.rank not in supervisor.ranks.alive
            if supervisor.replies(messages.Locals) or is_gone or self._interrupts.count > interrupts:
                break

    def wind_down(self) -> None:
        """Let ranks that have returned run their exit handlers, and kill the rest."""
        supervisor, interrupts = self._supervisor, self._interrupts.count
        try:
            if supervisor is not None and len(self._returned) == supervisor.ranks.size:
                for _ in supervisor.ticks(_EXIT_WAIT):
                    if not supervisor.ranks.alive or self._interrupts.count > min(1, interrupts):
                        break
                else:
                    self._watcher.note(
                        f"A thread or an exit handler kept a rank alive for {_EXIT_WAIT:.0f} s after the function had "
                        "returned, so it was killed. Close loggers and join threads before returning."
                    )
                supervisor.ranks.preload(self._returned[0].message.imported)
            elif supervisor is not None and self._interrupts.count < 2:
                self._abandon(supervisor)
        finally:
            self._end_ranks()
            self._recorder.close()

    def _abandon(self, supervisor: Supervisor) -> None:
        """As in a script that fails, the ranks' files are flushed and their exit handlers run."""
        views, interrupts = self._state.ranks, self._interrupts.count
        able = {rank for rank in supervisor.ranks.alive if not views[rank].dump}
        able = set() if all(view.heartbeat is None for view in views) else able  # none has begun the job
        supervisor.send(messages.Abandon(), able)
        for _ in supervisor.ticks(_ABANDON_WAIT):
            if able.isdisjoint(supervisor.ranks.alive) or self._interrupts.count > interrupts:
                break

    def _end_ranks(self) -> None:
        if self._supervisor is not None:
            self._supervisor.record(self._supervisor.ranks.close())
            self._supervisor.say_alerts(last=True)

    def load(self, *, values: bool = True) -> None:
        """Load the weights and the values, and change nothing in the notebook."""
        with sending.notebook_lock:
            if self._with_weights is not None:
                self._results.take_weights(self._with_weights)
                self._with_weights = None
            if values and not self._state.values:
                self._results.take_values(self._returned)

    def conclude(self) -> BaseException | None:
        """Update the notebook. Gives the error of a run that failed."""
        state, supervisor, failure, table = self._state, self._supervisor, self._failure, self._sent.table
        self.load(values=False)
        if self._returned:
            with sending.notebook_lock:
                updated = self._results.bring_home(self._returned)
            if state.outcome:
                state.outcome += " The notebook's objects are updated." if updated else ""
        if not isinstance(failure, Reply):
            return failure
        assert supervisor is not None
        error = supervisor.failures.error_for(failure, table, manager.idle_on)
        if self.offer_the_debugger():
            error.add_note(DEBUG_HINT)
        return error

    def offer_the_debugger(self) -> bool:
        failure, supervisor = self._failure, self._supervisor
        if not isinstance(failure, Reply) or supervisor is None:
            return False
        found = supervisor.replies(messages.Locals).get(failure.rank)
        if found is None or found.segment is None or not found.message.frames:
            return False
        runs.note_failure(
            PostMortem(failure.rank, failure.message.error, found.message, found.segment, self._sent.table)
        )
        return True

    def free_what_was_sent(self) -> None:
        """Once the ranks are gone, all but what their results refer to."""
        results = [*self._returned.values(), *filter(None, [self._with_weights])]
        self._sent.segment.keep_only(span for each in results for span in getattr(each.message, "refers_to", ()))

    def close(self) -> None:
        with self._cleanup:
            if self._supervisor is not None:
                self._supervisor.ranks.close()
                self._supervisor.close()
                self._sent.segment.trim()
