"""One call of a function on fresh ranks, from the first byte sent to the last process gone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbddp._launch import run as runs
from nbddp._launch import sending, sessions, start, writeback
from nbddp._launch.interrupts import Interrupts
from nbddp._launch.options import Options
from nbddp._launch.run import Lost, Run, RunState
from nbddp._launch.supervisor import Reply, Supervisor, Watcher
from nbddp._protocol import messages
from nbddp._transfer import parcel, settings
from nbddp._transfer.mirror import Mirror
from nbddp._transfer.payload import Payload
from nbddp._transfer.segment import Segment, Span

_EXIT_WAIT = 10.0  # seconds for the ranks' exit handlers
_SALVAGE_WAIT = 2.0  # seconds for a stuck rank to find its weights; and again for each GiB that was sent


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    pass_rank: bool,
    in_place: bool,
    watch: Callable[[RunState], Watcher],
) -> Run:
    roots = sending.check_call(fn, args, kwargs, pass_rank=pass_rank)
    mirror = Mirror(in_kernel=True, watch=False)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(mirror.clear)
        outbox = cleanup.enter_context(parcel.Outbox(mirror))
        payload, span = sending.pack_call(outbox, mirror, fn, args, kwargs, roots)
        writeback.refuse_spread(payload.models)

        state = RunState(sending.name_of(fn), options.where, options.nprocs, start.draw_seed(options.seed))
        run = runs.begin(state)
        watcher = cleanup.enter_context(contextlib.closing(watch(state)))
        for note in (*start.opening_notes(options), *sessions.notes_for_a_launch()):
            watcher.note(note)
        call = messages.Call(span, pass_rank, in_place)
        try:
            with Interrupts() as interrupts:
                _Launch(options, state, watcher, interrupts, mirror, payload, outbox.segment).run(call)
        except BaseException as error:
            if state.status == "running":
                state.end("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
    return run


class _Launch:
    def __init__(
        self,
        options: Options,
        state: RunState,
        watcher: Watcher,
        interrupts: Interrupts,
        mirror: Mirror,
        payload: Payload,
        sent: Segment,
    ) -> None:
        self._options = options
        self._state = state
        self._watcher = watcher
        self._interrupts = interrupts
        self._mirror = mirror
        self._payload = payload
        self._sent = sent

    def run(self, call: messages.Call) -> None:
        ranks = start.start_ranks(self._options, self._state.seed, self._interrupts, self._watcher)
        supervisor = Supervisor(ranks, self._state, self._watcher)
        with contextlib.closing(supervisor):
            try:
                for rank in range(ranks.size):
                    ranks.send(rank, call, self._sent.fd)
                self._state.phase = "running"
                self._supervise(supervisor)
            finally:
                supervisor.record(ranks.close())
            self._sent.trim()

    def _supervise(self, supervisor: Supervisor) -> None:
        ranks = supervisor.ranks
        while len(returned := supervisor.replies(messages.Returned)) < ranks.size:
            failure = supervisor.first_failure()
            if failure is not None or self._interrupts.count:
                error = KeyboardInterrupt() if failure is None else supervisor.error_for(failure, self._mirror)
                self._salvage(supervisor)
                raise error
            supervisor.listen()

        supervisor.send(messages.Exit())
        self._bring_home(returned)
        self._state.end("finished")
        for _ in supervisor.ticks(_EXIT_WAIT):
            if not ranks.alive or self._interrupts.count:
                break
        else:
            self._watcher.note(
                f"A thread or an exit handler kept a rank alive for {_EXIT_WAIT:.0f} s after the function had "
                "returned, so it was killed. Close loggers and join threads before returning."
            )
        ranks.preload(returned[0].message.imported)
        self._interrupts.check()

    def _salvage(self, supervisor: Supervisor) -> None:
        """Keep the weights of a run that will not finish, if a rank still has them."""
        ranks, interrupts = supervisor.ranks, self._interrupts.count
        reply = supervisor.replies(messages.Returned).get(0)
        # A rank that raised is idle. The others may be in the middle of a step.
        idle = [failure.rank for failure in supervisor.failures if failure.rank in ranks.alive]
        candidates = sorted(idle or ranks.alive)
        if reply is None and candidates and candidates[0] in ranks.pids:
            ranks.send(candidates[0], messages.Salvage())
            for _ in supervisor.ticks(_SALVAGE_WAIT * (1 + self._sent.size / 2**30)):
                reply = supervisor.replies(messages.Salvaged).get(candidates[0])
                if reply is not None or candidates[0] not in ranks.alive or self._interrupts.count > interrupts:
                    break
        if reply is None:
            self._state.weights = Lost("no rank still held them")
        else:
            self._take_weights(reply)

    def _load(self, reply: Reply, span: Span, *, copy: bool = False) -> parcel.Delivery:
        assert reply.segment is not None
        return parcel.unpack(self._mirror, reply.segment, span, copy=copy, earlier=self._sent)

    def _value(self, reply: Reply, span: Span | str) -> Any:
        """What is at `span`, or a `Lost` with the reason."""
        if isinstance(span, str):
            return Lost(span)
        try:
            return self._load(reply, span).value
        except Exception as error:
            return Lost(f"it does not load in the kernel ({type(error).__name__}: {error})")

    def _take_weights(self, reply: Reply) -> None:
        weights = reply.message.weights
        self._state.weights = self._value(reply, weights if isinstance(weights, str) else weights.parcel)
        self._state.trained = [] if isinstance(weights, str) else weights.trained

    def _bring_home(self, returned: dict[int, Reply]) -> None:
        first: messages.Returned = returned[0].message
        self._take_weights(returned[0])
        updated = first.update is not None and self._update(returned[0], first.update)
        for rank, reply in sorted(returned.items()):
            span = first.own_value if rank == 0 and updated and first.own_value else reply.message.value
            self._state.values[rank] = self._value(reply, span)
            assert reply.segment is not None
            reply.segment.trim()
        lost = [(rank, value) for rank, value in self._state.values.items() if isinstance(value, Lost)]
        for rank, value in lost[:1]:
            self._watcher.note(f"Rank {rank}'s return value could not be sent: {value.why}. The rest came back.")
        for note in first.notes:
            self._watcher.note(note)

    def _update(self, reply: Reply, update: Span | str) -> bool:
        models = self._payload.models
        before = {name: writeback.Outline.of(model) for name, model in models.items()}
        if not isinstance(update, str):
            try:
                delivery = self._load(reply, update, copy=True)
                writeback.apply(delivery, self._payload.stateful, ranks_on_gpus=self._options.gpus is not None)
            except Exception as error:
                update = f"{type(error).__name__}: {error}"
        if isinstance(update, str):
            kept = "" if isinstance(self._state.weights, Lost) else " run.weights has the trained weights."
            self._watcher.note(f"The notebook's objects were not updated, because of {update}.{kept}")
            return False
        settings.write(delivery.value)
        for name, model in models.items():
            if changes := before[name].changes(writeback.Outline.of(model)):
                self._watcher.note(f"{name} came back as it was on rank 0: {changes}.")
        return True
