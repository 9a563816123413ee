"""Loads what a launch's ranks sent back, and updates the notebook's objects with it.

Loading runs the user's code and looks at the notebook's variables, so it is for the thread that the user called from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbddp._compat.interruptible import uninterrupted
from nbddp._kernel.capture.sending import notebook_lock
from nbddp._kernel.options import Options
from nbddp._kernel.returns import post_mortem, remote_errors, writeback
from nbddp._kernel.returns.reconcile import reconcile
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._run.result import Lost
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.runner import Outcome
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.payload import Payload
from nbddp._transfer.pickling import metric_states, wrappers
from nbddp._transfer.state import code, settings
from nbddp._transfer.table import delta, paths
from nbddp._transfer.table.object_table import ObjectTable


class Sent(NamedTuple):
    """What a launch gave its ranks. Their results refer to it."""

    payload: Payload
    table: ObjectTable
    segment: Segment


class Results:
    def __init__(
        self,
        job: Job,
        sent: Sent,
        options: Options,
        note: Callable[[str], None],
        idle_on: Callable[[int], dict[int, int]],
    ) -> None:
        self.job, self._result = job, job.result
        self._payload, self._table, self._sent = sent
        self._options = options
        self._note = note
        self._idle_on = idle_on
        self._has_weights = False
        self._before = {name: code.namespace().get(name) for name in self._payload.brought}

    def load_weights(self, outcome: Outcome) -> None:
        """This changes nothing in the notebook, nor does `load_values`."""
        with notebook_lock, uninterrupted():
            if self._has_weights:
                return
            self._has_weights, reply = True, outcome.with_weights
            weights = (reply and reply.message.weights) or outcome.why_no_weights
            if reply is None or isinstance(weights, str):
                self._result.weights = Lost(str(weights))
            else:
                self._result.weights, self._result.trained = self._value(reply.memory, weights.delta), weights.trained
                self._result.left_out = weights.left_out
            if (first := outcome.returned.get(0)) is not None and first.message.states is not None:
                others = self._value(first.memory, first.message.states)
                self._result.others = {} if isinstance(others, Lost) else others

    def load_values(self, outcome: Outcome) -> None:
        with notebook_lock, uninterrupted():
            for rank, reply in outcome.returned.items():
                if rank not in self._result.values:
                    self._result.values[rank] = self._value(reply.memory, reply.message.value)

    def conclude(self, outcome: Outcome) -> BaseException | None:
        """Update the notebook. Gives the error of a run that failed. Nothing can be loaded afterwards."""
        self.load_weights(outcome)
        with notebook_lock:
            if outcome.returned and self._bring_home(outcome):
                self._result.addendum = "The notebook's objects are updated."
        if outcome.error is not None and self._result.addendum:
            outcome.error.add_note(self._result.addendum)
        if outcome.failure is None:
            return outcome.error
        error = remote_errors.error_for(outcome.failure, self._table, self._idle_on)
        if self.offer_the_debugger(outcome):
            error.add_note(remote_errors.DEBUG_HINT)
        return error

    def offer_the_debugger(self, outcome: Outcome) -> bool:
        raised, found = outcome.failure and outcome.failure.raised, outcome.frames
        if not raised or found is None or found.segment is None or not found.message.frames:
            return False
        post_mortem.offer(
            post_mortem.PostMortem(found.rank, raised.message.error, found.message, found.segment, self._table)
        )
        return True

    def free_what_was_sent(self, outcome: Outcome) -> None:
        """Once the ranks are gone, all but what their results refer to."""
        results = [*outcome.returned.values(), *filter(None, [outcome.with_weights])]
        returned = (each.message for each in results if isinstance(each.message, messages.Returned))
        self._sent.keep_only(span for each in returned for span in each.refers_to)

    def _bring_home(self, outcome: Outcome) -> bool:
        """Says whether the notebook's objects were all updated."""
        returned, values = outcome.returned, self._result.values
        first = returned[0].message
        updated = first.update is not None and self._update(returned[0], first.update)
        others = [(each.memory, span) for each in returned.values() if (span := each.message.metric_states)]
        if updated and others:
            states = [self._load(*each, copy=True).value for each in others]
            if failed := metric_states.merge(self._payload.stateful, states):
                self._note(metric_states.NOT_MERGED.format(", ".join(failed)))
        if updated and first.own_value:
            values[0] = self._value(returned[0].memory, first.own_value)
        self.load_values(outcome)
        for reply in returned.values():
            reply.memory.trim()
        lost = sorted(rank for rank, value in values.items() if isinstance(value, Lost))
        for rank in lost[:1]:
            self._note(f"Rank {rank}'s return value could not be sent: {values[rank].why}. The rest came back.")
        for note in first.notes:
            self._note(note)
        elsewhere = sorted({name for reply in returned.values() for name in reply.message.stepped} - first.stepped)
        if elsewhere and first.update is not None:
            self._note(
                f"Only other ranks trained {', '.join(elsewhere[:3])}{' and more' if len(elsewhere) > 3 else ''}, "
                "and the notebook has rank 0's. Return each rank's part, and take it from run.rank_values."
            )
        return updated

    def _load(self, segment: Segment, span: Span, *, copy: bool = False) -> delta.Delivery:
        return delta.unpack(self._table, segment, span, copy=copy, earlier=self._sent)

    def _value(self, segment: Segment, span: Span | str) -> Any:
        """What is at `span`, or a `Lost` with the reason."""
        if isinstance(span, str):
            return Lost(span)
        try:
            return self._load(segment, span).value
        except Exception as error:
            return Lost(f"it does not load in the kernel ({type(error).__name__}: {error})")

    def _update(self, reply: Reply[messages.Returned], update: Span | str) -> bool:
        models, left_out = self._payload.models, []
        before = {name: writeback.Outline.of(model) for name, model in models.items()}
        kept = "" if isinstance(self._result.weights, Lost) else " run.weights has the trained weights."
        if not isinstance(update, str):
            try:
                delivery = self._load(reply.memory, update, copy=True)
                left_out = self._leave_out_changed(delivery) if self._table.watch else []
                notes = writeback.apply(delivery, self._payload.stateful, self._options, reply.message.gpu_peak)
            except Exception as error:
                update = f"{type(error).__name__}: {error}"
        if isinstance(update, str):
            self._note(f"The notebook's objects were not updated, because of {update}.{kept}")
            return False
        settings.write(delivery.value)
        for note in notes:
            self._note(note)
        if left_out:
            self._note(f"Not updated, since the notebook made changes during the run: {', '.join(left_out)}.{kept}")
        for name, model in models.items():
            if changes := before[name].changes(writeback.Outline.of(model)):
                self._note(f"{name} came back as it was on rank 0: {changes}.")
        return not left_out

    def _leave_out_changed(self, delivery: delta.Delivery) -> list[str]:
        """Take out the updates that clash with what the notebook has done since, and name their objects."""
        payload, namespace = self._payload, code.namespace()
        rebound = [name for name in delivery.bindings if namespace.get(name) is not self._before.get(name)]
        delivery.bindings = {name: value for name, value in delivery.bindings.items() if name not in rebound}
        conflicts = reconcile(delivery, [*wrappers.not_submodules(payload.stateful), *payload.brought.values()])
        if parts := list(paths.paths_to(self._table, payload.models, conflicts.overwritten).values()):
            listed = ", ".join(parts[:3]) + (" and more" if len(parts) > 3 else "")
            self._note(f"Both the notebook and the run changed {listed}. The run's values hold.")
        names = {id(value): name for name, value in reversed(namespace.copy().items()) if name[0] != "_"}
        names.update({id(model): name for name, model in payload.models.items()})
        return [*(names.get(id(obj), type(obj).__name__) for obj in conflicts.left_out), *rebound]
