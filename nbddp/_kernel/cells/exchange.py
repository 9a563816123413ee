"""One exchange with the live ranks: a cell, a pull, a question or a debugger."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from nbddp._kernel.capture import sending
from nbddp._kernel.cells.notebook_replica import CellInputs
from nbddp._kernel.cells.session import Session
from nbddp._kernel.returns import remote_errors
from nbddp._protocol import messages
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.result import Lost
from nbddp._supervisor import salvage
from nbddp._supervisor.decisions import liveness, sharding
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.supervisor import CELL, Ending, Supervisor
from nbddp._transfer.memory import free_memory
from nbddp._transfer.pickling import metric_states, wrappers
from nbddp._transfer.state import code, slots
from nbddp._transfer.table import delta

_M = TypeVar("_M", bound=messages.FromRank)
_SLOW_RETURN = 5.0  # seconds
_UNAVERAGED = "Every rank had made a step with gradients that were never averaged, so none is kept."


class RanksLost(Exception):
    """The ranks cannot go on. `error` is what the cell raises."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Exchange:
    """Any method may raise `RanksLost`."""

    def __init__(self, session: Session, supervisor: Supervisor) -> None:
        self._session = session
        self._replica = session.replica
        self._supervisor = supervisor
        self._group, self._result, self._note = supervisor.group, supervisor.job.result, supervisor.observers.note
        self.interrupts = supervisor.interrupts
        self._everyone = range(self._group.ranks.size)
        self._blamed = 0

    def run(
        self,
        inputs: CellInputs,
        outbox: delta.Outbox,
        spans: list[tuple[int, int]],
        seed: int | None,
        next_steps: dict[str, int] | None = None,
        *,
        is_push: bool = False,
        around: messages.Surroundings | None = None,
    ) -> BaseException | None:
        """Run a cell and take its changes. Gives the error that the cell must raise."""
        supervisor, shown = self._supervisor, self._supervisor.job.description.shown
        message = messages.RunCell(
            spans[0],
            self._replica.table.round,
            list(inputs.changes.survey.names),
            self._session.new_surroundings(around),
            seed,
            False,
            next_steps or {},
            not is_push,
        )
        for rank in self._everyone:
            around = message.surroundings and self._group.ranks.seats[rank].adapt(message.surroundings)
            own = dataclasses.replace(message, delta=spans[rank], shows=rank in shown, surroundings=around)
            self._group.send(own, [rank], outbox.segment.fd)
        self._session.with_frames = []
        ending = supervisor.watch(CELL)
        error, unblocked = self._error_of(ending), ending.stopping is not None and ending.stopping.unblocked

        replies = self._group.take(messages.Ended)
        ended = [reply.message for reply in replies.values()]
        self._offer_the_debugger(error, [rank for rank in self._everyone if replies[rank].message.keeps_frames])
        if all(each.loaded for each in ended):
            self._replica.commit(inputs)
        elif any(each.loaded for each in ended):
            assert error is not None
            raise RanksLost(error)
        unmatched = any(
            each.collectives.get(group, count) != count
            for one in ended
            for group, count in one.collectives.items()
            for each in ended
        )
        regroup = error is not None and (unblocked or unmatched or supervisor.failures.lost_a_connection())
        self._session.has_shards = any(each.has_shards for each in ended)
        regroup |= self._session.has_shards and not all(each.has_group for each in ended)
        supervisor.failures.clear()
        if (source := liveness.first_sound(supervisor.status.ranks) if regroup else 0) is None:
            assert error is not None
            self._note(_UNAVERAGED)
            raise RanksLost(error)
        kept, began = [] if is_push else self._replica.kept(), time.monotonic()
        collect = messages.Collect(error is not None, regroup, isinstance(error, Interrupted), source, kept)
        collect.why_shards_disagree = sharding.why_shards_disagree(supervisor.status.ranks)
        collect.has_shards, collect.may_catch_up = (
            self._session.has_shards,
            sharding.may_catch_up(supervisor.status.ranks),
        )
        changes = self._ask(collect, self._everyone, messages.Changes, error)
        with sending.notebook_lock:
            self._take(changes)
        if error is None:
            self._mention_keep(time.monotonic() - began, changes[0].message)
        if error is None and self.interrupts.count:
            return Interrupted("The cell had just finished.")
        return error

    def collect_shards(self, *, brings: Sequence[str] = (), stores: bool = False) -> None:
        """For what the notebook has on the meta device: bring these variables' values, or have all written to disk."""
        collect = messages.Collect(keep=self._replica.kept(), has_shards=True, brings=brings, stores=stores)
        replies = self._ask(collect, self._everyone, messages.Changes)
        with sending.notebook_lock:
            self._take(replies)
            if (span := replies[0].message.stored) is not None:
                self._session.remote_weights.note_stored(
                    delta.unpack(self._replica.table, replies[0].memory, span).value
                )

    def _mention_keep(self, seconds: float, changes: messages.Changes) -> None:
        if seconds < _SLOW_RETURN or self._session.has_mentioned_keep:
            return
        changed = {name: code.namespace().get(name) for name in changes.digests if name not in changes.wrapped}
        sorts = (torch.nn.Module, torch.optim.Optimizer)
        if names := [name for name, each in changed.items() if issubclass(type(each), sorts)] or list(changes.wrapped):
            self._session.has_mentioned_keep = True
            self._note(
                f"Bringing back this cell's changes took {seconds:.0f} s. `%%ddp --keep {','.join(names)}` leaves "
                "those on the ranks until the notebook uses them."
            )

    def _salvage(self) -> None:
        """The ranks are about to be lost."""
        reply = salvage.weights(self._supervisor)
        weights = None if reply is None else reply.message.weights
        if reply is None or reply.segment is None or not isinstance(weights, messages.Weights) or not weights.trained:
            return
        with contextlib.suppress(Exception), sending.notebook_lock:  # the cell's own error matters more
            self._result.weights = delta.unpack(self._replica.table, reply.memory, weights.delta).value
            self._result.trained = weights.trained
            self._note(f"nbddp.last_run().weights has the weights as rank {reply.rank} had them.")

    def _error_of(self, ending: Ending) -> BaseException | None:
        """What the cell is to raise, if its ranks can go on."""
        failure, note = ending.failure, self._note
        error = None if failure is None else remote_errors.error_for(failure, self._replica.table)
        if failure is not None:
            self._blamed = failure.rank
        if ending.how == "answered":
            return error or (None if ending.stopping is None else Interrupted(ending.stopping.report()))
        if ending.how == "failed":
            if (fatal := self._supervisor.failures.fatal()) is not None and fatal.rank != self._blamed:
                note(f"Then {fatal.text}")
            self._salvage()
        elif ending.how == "stuck" and error is not None:
            note(ending.detail)
        raise RanksLost(error or Interrupted(ending.detail))

    def _offer_the_debugger(self, error: BaseException | None, ranks: list[int]) -> None:
        self._session.with_frames = sorted(ranks, key=lambda rank: rank != self._blamed)
        if error is not None and ranks:
            held = (
                " Until the next %%ddp cell, the failed frames keep their GPU memory."
                if self._session.options.gpus
                else ""
            )
            error.add_note(remote_errors.DEBUG_HINT + held)

    def debug(self, rank: int) -> None:
        self._supervisor.expect_no_progress()
        self._ask(messages.Debug(), [rank], messages.Ended)

    def _ask(
        self, order: messages.Order, ranks: Sequence[int], kind: type[_M], error: BaseException | None = None
    ) -> dict[int, Reply[_M]]:
        """`error` is that of the cell, from which the ranks are to recover."""
        supervisor, interrupts = self._supervisor, self.interrupts.count
        self._group.send(order, ranks)
        for _ in supervisor.ticks() if error is None else supervisor.ticks_while_working():
            if self._group.replies(kind).keys() >= set(ranks):
                return self._group.take(kind)
            if (failure := supervisor.failures.first()) is not None:
                cause = remote_errors.error_for(failure, self._replica.table)
                if error is not None:
                    self._note(f"The ranks could not recover: {cause}")
                raise RanksLost(error or cause)
            if self.interrupts.count > max(1, interrupts):
                raise RanksLost(KeyboardInterrupt())
        raise RanksLost(error or WorkerError("the ranks did not answer"))

    def _take(self, replies: dict[int, Reply[messages.Changes]]) -> None:
        replica = self._replica
        reports = [replies[rank].message for rank in self._everyone]
        for rank, report in enumerate(reports):
            replica.note_report(rank, report)
        self._session.memory = [report.memory for report in reports]
        first, stays = reports[0], dict(reports[0].stays)
        known_behind, differing = replica.behind(), replica.compare(reports)
        if self._try_to_take(replies[0]) is not None:
            # One value that does not load here must not cost the others.
            for name in (name for name, digest in first.digests.items() if digest is not None and name not in stays):
                if (why := self.pull(name, 0)) is not None:
                    stays[name] = replica.did_not_arrive(name, why)
        else:
            self._take_weights(replies[0])
        replica.delete(name for name, digest in first.digests.items() if digest is None)

        remarks, whole = [], self._merge_metrics(reports)
        replica.note_merged(whole)
        replica.update_modules(first.digests)
        if differing := [name for name in differing if name not in {*stays, *whole} and not name.startswith("_")]:
            remarks.append(f"Differ between ranks (the notebook has rank 0's): {', '.join(differing)}.")
        staying = [name for name in stays if replica.leave_on_ranks(name, stays[name])]
        if staying := [name for name in staying if slots.shown(name) == name]:
            remarks.append(f"Stay on the ranks: {', '.join(staying)}.")
        for name in replica.meta.new_models():
            remarks.append(
                f"{name} is on the meta device here. Its weights stay sharded on the ranks, where nbddp.save_weights "
                f"exports them; `%ddp pull {name}` brings them."
            )
        if remarks:
            self._supervisor.observers.tell(lambda each: each.remark(" ".join(remarks)))
        for note in dict.fromkeys(first.notes):
            if not any(note.startswith(f"Part of {name} ") for name in known_behind):
                self._note(note)

    def _merge_metrics(self, reports: list[messages.Changes]) -> set[str]:
        """Gives the variables that now have all ranks' samples. The next cell sees a change of the notebook's."""
        withheld = reports[0].withheld.values()
        keys = {key for each in reports for key in each.metric_states}.difference(*withheld)
        metrics = {key: entry.obj for key in keys if (entry := self._replica.table.entry_for(key)) is not None}
        if not metrics:
            return set()
        others = [
            {at: each.metric_states[key] for at, key in enumerate(metrics) if key in each.metric_states}
            for each in reports
        ]
        if failed := metric_states.merge(list(metrics.values()), others):
            self._note(metric_states.NOT_MERGED.format(", ".join(failed)))
            return set()
        return {name for name in reports[0].digests if metric_states.is_only_metrics(code.namespace().get(name))}

    def _try_to_take(self, reply: Reply[messages.Changes], *, assigns: bool = True) -> str | None:
        """Gives the reason if the changes could not be taken."""
        try:
            if not free_memory.fits(size := reply.message.new_bytes):
                raise MemoryError(f"it takes {size / 2**30:.1f} GiB, and {free_memory.free() / 2**30:.1f} GiB are free")
            notes = self._replica.apply(reply.message, reply.memory, self._session.options, assigns=assigns)
        except Exception as error:
            self._group.send(messages.Retract(), [0])
            return reply.message.delta if isinstance(reply.message.delta, str) else f"{type(error).__name__}: {error}"
        finally:
            self._replica.note_withheld(reply.message)
        for note in notes:
            self._note(note)
        return None

    def _take_weights(self, reply: Reply[messages.Changes]) -> None:
        weights = reply.message.weights
        if not isinstance(weights, messages.Weights):
            self._result.weights = {} if weights is None else Lost(weights)
            return
        states = self._session.remote_weights.awaiting(
            delta.unpack(self._replica.table, reply.memory, weights.delta).value
        )
        self._result.weights, self._result.trained = states, weights.trained
        variables = {name: code.namespace().get(name) for name in (*states, *reply.message.digests)}
        found = {
            name: wrappers.unwrap(each) for name, each in variables.items() if issubclass(type(each), torch.nn.Module)
        }
        trained = [found[name] for name in states if name in found]
        self._result.left_out = {
            name: "a cell's run has only the models that it trained. The notebook's variable has it"
            for name, model in found.items()
            if not any(model is each for each in trained)
        }
        reply.memory.trim()

    def pull(self, name: str, rank: int, *, assigns: bool = True) -> str | None:
        """Bring a variable into the notebook. Gives the reason if it could not be brought."""
        has_stayed = bool(self._replica.kept()) or name in self._replica.on_ranks()
        reply = self._pulled(messages.Pull(name), rank)
        changes = reply.message
        self._replica.note_report(rank, changes)
        if rank == 0:
            with sending.notebook_lock:
                why = self._try_to_take(reply, assigns=assigns)
                self._replica.update_modules([name])
            if why is None and (name in changes.stays or changes.withheld.get(name)):
                return changes.stays[name].why if name in changes.stays else changes.notes[0]
            if why is None and has_stayed:
                self._group.send(messages.Settle(name), self._everyone[1:])
            return why
        try:
            self._replica.take_copy(name, reply.message, reply.memory)
        except Exception as error:
            return str(error)
        return None

    def _pulled(self, order: messages.Pull, rank: int) -> Reply[messages.Changes]:
        if self._session.has_shards:
            self._group.send(messages.HelpGather(rank), [each for each in self._everyone if each != rank])
        return self._ask(order, [rank], messages.Changes)[rank]

    def copy_of_part(self, name: str, steps: Sequence[tuple[bool, Any]], rank: int) -> Any:
        """Copy a part of a variable from one rank. Gives `Lost`, with the reason, if the part cannot be sent."""
        reply = self._pulled(messages.Pull(name, steps), rank)
        self._replica.note_report(rank, reply.message)
        if isinstance(reply.message.delta, str) or reply.message.delta is None:
            return Lost(str(reply.message.delta))
        try:
            return delta.unpack(self._replica.table, reply.memory, reply.message.delta, copy=True).value
        except Exception as error:
            return Lost(f"{type(error).__name__}: {error}")

    def describe(self) -> list[messages.Description]:
        replies = self._ask(messages.Describe(), self._everyone, messages.Description)
        return [replies[rank].message for rank in self._everyone]
