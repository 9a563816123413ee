"""The job of `notebook_launch`: call the function, and send back its value and what it trained."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from nbddp._protocol import messages
from nbddp._rank import context, imports, setup, usage
from nbddp._rank.auto import program
from nbddp._rank.distributed import recovery, shards
from nbddp._rank.distributed.group import World
from nbddp._rank.jobs import return_bar, sharded_results, storing, unsendable
from nbddp._rank.jobs.modules import Modules
from nbddp._rank.link import Link
from nbddp._rank.loop import models
from nbddp._rank.loop.training_loop import Loop
from nbddp._rank.sharded import fsdp_internals, optimizer_shards, proxies
from nbddp._transfer.bulk import offers
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.payload import Payload, Preamble
from nbddp._transfer.pickling import metric_states, wrappers
from nbddp._transfer.state import code, settings
from nbddp._transfer.table import delta, kinds, paths
from nbddp._transfer.table.delta import Outbox
from nbddp._transfer.table.entries import Entry, Survey, below, held_by
from nbddp._transfer.table.object_table import ObjectTable
from nbddp._transfer.table.pruning import Pruner


class _Loaded(NamedTuple):
    """What arrived. It holds tensors only through the table, which lets go of those that the job drops."""

    payload: Payload
    bindings: dict[str, Any]
    entries: set[Entry]
    spans: dict[Entry, Span]  # where in the kernel's segment each buffer lies


class CallJob:
    def __init__(self, call: messages.Call, table: ObjectTable, link: Link, loop: Loop, world: World) -> None:
        assert context.current is not None
        self._rank = context.current
        self._call, self._rank.seed = call, call.seed
        self._table = proxies.table = table
        self._link = link
        self._loop = loop
        self._world = world
        self._found, self._modules = loop.models, Modules(link)
        self._rank.is_trained, self._rank.note_restored = loop.models.is_trained, loop.models.note_restored
        self.sent_models: dict[nn.Module, str] = {}
        self._stepped: set[str] = set()
        self._result: tuple[Any, _Loaded, list[str]] | None = None

    def run(self, segment: Segment) -> None:
        preloaded = len(sys.modules)
        loaded = self._load(segment)
        payload = loaded.payload
        self.sent_models = {model: name for name, model in payload.models.items()}
        metric_states.all_ranks_count_all = self._call.auto
        metric_states.reset(payload.stateful if self._rank.rank else ())
        setup.seed()

        arguments = (self._rank.local_rank, *payload.args) if self._call.pass_rank else payload.args
        value, replicas = None, self._loop.diagnostics.replicas
        replicas.names_rank |= self._call.pass_rank
        roots = [*payload.roots.values(), *payload.stateful, *loaded.bindings.values(), *payload.carried.values()]
        pruner = Pruner(self._table, lambda: roots, optimizer_shards.proxies_on_devices, keeps_changed=False)
        with self._loop.reclaimer.during(pruner), self._loop.job():
            self._modules.prepare(payload.preamble, payload.carried)
            with self._as_asked(), payload.preamble.modes.entered():
                value = payload.fn(*arguments, **payload.kwargs)
            replicas.returns = value is not None
        if self._loop.how != "finished":
            for obj in (*payload.stateful, *self._found.trained):
                recovery.clear_half_step(obj)

        self._stepped = {
            f"{name}.{key}"
            for name, model in payload.models.items()
            for key, parameter in model.named_parameters()
            if id(parameter) in self._found.held
        }
        self._result = value, loaded, imports.since(preloaded)
        if self._sharded():
            self._link.send(messages.HoldsShards("its model is sharded", has_group=dist.is_initialized()))
        else:
            self._return(*self._result)

    def _sharded(self) -> list[nn.Module]:
        return [model for model in (*self._found.trained, *self.sent_models) if fsdp_internals.units(model)]

    def join_shards(self, *, regroup: bool) -> None:
        assert self._result is not None
        if regroup:
            self._world.replace()
        with self._link.reporting():
            try:
                census = sharded_results.settle(self._sharded(), self._call, self._link)
            except (shards.MissingShards, OSError) as error:
                return self._link.send(messages.HoldsShards(str(error)))
            for rank in range(self._rank.world_size):  # each may have returned the model
                with census.turn(rank):
                    if rank == self._rank.rank:
                        self._return(*self._result)

    def undo_module_changes(self) -> None:
        """Take out of the modules what the job has brought for them, in a process that goes on without it."""
        self._modules.prepare(Preamble(), {})

    def _as_asked(self) -> contextlib.AbstractContextManager[None]:
        if self._call.auto:
            return program.as_one(self._link, self._loop.timer, self._call.streams)
        return contextlib.nullcontext()

    def _load(self, segment: Segment) -> _Loaded:
        with segment:
            delivery = delta.unpack(self._table, segment, self._call.delta, gpu=self._rank.device, is_first=True)
            delivery.apply()
        offers.loaded.clear()
        self._loop.expect(self._world, delivery.new[1], is_cell=False, is_independent=self._call.independent)
        if self._rank.rank != 0:  # it sends back no changes
            delivery.enter_code()
            return _Loaded(delivery.value, delivery.bindings, set(), {})
        delivery.enter()
        buffers = delivery.loader.new_memory
        spans = {entry: buffers[entry.obj] for entry in self._table.entries_of(buffers)}
        return _Loaded(delivery.value, delivery.bindings, set(self._table.entries_of(delivery.new[1])), spans)

    def repair(self, source: int) -> None:
        assert self._result is not None
        self._world.replace()
        unsent = (model for model in self._found.trained if model not in self.sent_models)
        replicas = dict(enumerate([*self._result[1].payload.stateful, *unsent]))
        recovery.make_replicas_equal(replicas, source, self._link.still_working)
        self._return(*self._result)

    def _return(self, value: Any, loaded: _Loaded, imported: list[str]) -> None:
        if self._call.stores:
            self._store(value, loaded)
        if not self._call.sends_back:
            with Segment() as empty:
                return self._link.send(messages.Returned("it is in the run's folder", imported=imported), empty)
        if self._rank.rank == 0:
            return self._return_all(value, loaded, imported)
        with Outbox(self._table) as outbox:
            result = messages.Returned(self._pack_value(outbox, value), stepped=self._stepped)
            if self._call.in_place and (states := metric_states.read(loaded.payload.stateful)):
                result.metric_states = outbox.pack(states, has=delta.is_shared_code)
            self._link.send(result, outbox.segment)

    def _store(self, value: Any, loaded: _Loaded) -> None:
        storing.send_value(self._link, value)
        if self._rank.rank == 0:
            self._table.watch_new = False
            self._table.survey(list(self.sent_models))
            self.store_states(self._states(loaded), loaded.payload)

    def store_states(self, states: models.States | str, payload: Payload | None = None) -> None:
        if self._call.stores:
            others = {} if payload is None else storing.others(payload, self._table)
            storing.send_states(self._link, states, others, self._rank.steps)

    def _return_all(self, value: Any, loaded: _Loaded, imported: list[str]) -> None:
        table, payload = self._table, loaded.payload
        table.watch_new, meter = False, return_bar.meter(self._link, table)
        namespace = code.namespace()
        made = {name: namespace[name] for name in payload.brought if name in namespace}
        named = {**payload.models, **payload.roots, **loaded.bindings}
        survey = table.survey(everything := [*named.values(), *payload.stateful, *made.values()])
        if (notes := unsendable.leave_out_attributes(table, survey.entries, named)) is not None:
            survey = table.survey(everything)
        owned = held_by(table.entries_of(payload.stateful))
        brought = [*payload.brought.values(), *made.values()]
        owned = list(dict.fromkeys([*owned, *below(table.entries_of(brought))]))
        as_sent = {
            entry.obj: loaded.spans[entry] for entry in survey.entries if entry in loaded.spans and not entry.dirty
        }

        states = self._states(loaded)

        with Outbox(table, as_sent=as_sent) as outbox:
            outbox.show_on(meter)
            outbox.expect({**named, **made}, filter(unsendable.is_pending, owned))
            result = messages.Returned(self._pack_value(outbox, value), imported=imported, stepped=self._stepped)
            result.gpu_peak = usage.gpu_peak()
            result.weights = models.pack_weights(outbox, sharded_results.as_stored(states), delta.is_shared_code)
            if self._call.in_place:
                result.notes += notes or ()
                result.update = self._pack_update(outbox, loaded, owned, made, result.notes)
                result.own_value = self._pack_own_value(outbox, value, payload, result)
                result.notes += sharded_results.notes(payload.models)
                result.notes += _left_behind(table, survey, set(owned), loaded)
            result.states = storing.pack_others(outbox, payload)
            if unsent := [model for model in self._found.trained if model not in self.sent_models]:
                result.notes += [
                    f"{name} was made anew as the ranks imported its module, and the notebook's is untouched. "
                    "Pass it to the function to have it updated; run.weights has the result."
                    for name in imports.names_of(unsent)
                ]
            if self._found.forgotten:
                result.notes.append(f"run.all_weights has only the last {models.MOST_KEPT} models that were trained.")
            result.refers_to = outbox.referred_to
            outbox.show_on(None)
            self._link.send(result, outbox.segment)

    def _has_new_weights(self, model: nn.Module) -> bool:
        tensors = self._table.entries_of([*model.parameters(), *model.buffers()])
        buffers = [child for entry in tensors for child in entry.children if child.kind is kinds.BYTES]
        return any(entry.dirty for entry in buffers) or sharded_results.is_on_meta(model)

    def _pack_value(self, outbox: Outbox, value: Any) -> Span | str:
        try:
            return outbox.pack(value, has=delta.is_shared_code)
        except Exception as error:
            return paths.why_not(self._table, {"the value": value}, error)

    def _pack_own_value(self, outbox: Outbox, value: Any, payload: Payload, result: messages.Returned) -> Span | None:
        """After `model = run.value` the notebook's optimizer must still point at `model`."""
        stateful = {entry for entry in self._table.entries_of(payload.stateful) if entry.shared}
        stateful.update(entry for entry in held_by(stateful) if entry.shared and isinstance(entry.obj, nn.Parameter))
        if value is None or not stateful or isinstance(result.value, str) or isinstance(result.update, str):
            return None
        met = []

        def has(entry: Entry) -> bool:
            if entry in stateful:
                met.append(entry)
            return entry in stateful or delta.is_shared_code(entry)

        span = outbox.pack(value, has=has)
        return span if met else None

    def _pack_update(
        self, outbox: Outbox, loaded: _Loaded, owned: list[Entry], made: dict[str, Any], notes: list[str]
    ) -> Span | str:
        """What cannot be sent costs neither the weights nor the optimizers' state."""
        table, stuck = self._table, unsendable.stuck_among(below(owned))  # a new hook's closure too
        named = {**loaded.payload.models, **loaded.payload.roots, **loaded.bindings, **made}
        updates = [entry for entry in owned if entry.dirty and entry.shared and entry not in stuck]
        entries = {name: table.entry_of(value) for name, value in made.items()}
        bindings = {
            name: made[name]
            for name, entry in entries.items()
            if (_is_rebound(name, made[name], loaded.bindings) or (entry is not None and not entry.shared))
            and entry not in stuck
        }
        behind = (stuck[entry] for entry in owned if entry in stuck and (entry.shared or entry in entries.values()))
        for cause in list(dict.fromkeys(behind))[:3]:
            notes.append(
                f"All came back but what holds this, which cannot be sent: {paths.explain(table, named, cause)}."
            )
        try:
            new = outbox.new_entries(bindings.values(), updates)
            return outbox.pack(settings.read_hook_counter(), bindings=bindings, updates=updates, new=new)
        except Exception as error:
            return paths.why_not(table, named, error)

    def _states(self, loaded: _Loaded) -> models.States | str:
        """The state of each model that the job trained, changed or assigned. It needs a survey first."""
        trained, changed = self._found.trained, filter(self._has_new_weights, self.sent_models)
        own = {**self._found.restored, **trained}
        names = {model: self.sent_models.get(model) or own[model] for model in (*own, *changed)}
        states = models.states_of(names, list(trained), retired=self._found.retired)
        if isinstance(states, str):
            return states
        by_name, left_out = dict(states.by_name), {}
        for name, value in list(code.namespace().items()):
            if not issubclass(type(value), nn.Module) or not _is_rebound(name, value, loaded.bindings):
                continue
            model = wrappers.unwrap(value)
            if model in names or not any(True for _ in (*model.parameters(), *model.buffers())):
                continue
            if name not in loaded.payload.brought:
                left_out[name] = "the function only assigned it to a global variable. Return it, or use bring_back"
            elif models.is_sharded(model):
                left_out[name] = "it is sharded over the ranks"
            elif isinstance(made := models.states_of({model: name}, []), str):
                left_out[name] = made
            else:
                by_name.update(made.by_name)
        return states._replace(by_name=by_name, left_out=left_out)


def _left_behind(table: ObjectTable, survey: Survey, owned: set[Entry], loaded: _Loaded) -> list[str]:
    """One line for whatever else the job changed, which the notebook will not see."""
    namespace, sent = code.namespace(), loaded.bindings
    roots = {**loaded.payload.roots, **sent}
    writes = {
        name
        for entry in survey.entries
        if entry.kind is kinds.FUNCTION and entry.obj.__globals__ is namespace
        for name in code.uses(entry.obj.__code__).writes
    }
    writes.difference_update(loaded.payload.brought)
    names = [name for name in sorted(writes) if name in namespace and _is_rebound(name, namespace[name], sent)]
    owned = owned.union(table.entries_of(holder for holder, *_ in loaded.payload.preamble.to_wrap))
    arrived = set(table.after_splits(loaded.entries))
    changed = [
        entry
        for entry in survey.entries
        if entry.dirty and entry in arrived and entry not in owned and _is_worth_a_word(entry)
    ]
    names += [paths.variable_in(path) for path in paths.paths_to(table, roots, changed[:100]).values()]
    names = [name for name in dict.fromkeys(names) if "._" not in name]  # not private caches
    if not names:
        return []
    listed = ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")
    it = "it" if len(names) == 1 else "them"
    return [f"Rank 0 changed {listed}, but the notebook's own did not change. Return {it}, or pass bring_back=True."]


def _is_rebound(name: str, value: Any, sent: dict[str, Any]) -> bool:
    return name not in sent or wrappers.unwrap(value) is not wrappers.unwrap(sent[name])


def _is_worth_a_word(entry: Entry) -> bool:
    """Not the bookkeeping that comes with merely using an object."""
    cls = type(entry.obj)
    if entry.kind is kinds.FUNCTION or (issubclass(cls, torch.utils.data.Sampler) and hasattr(cls, "set_epoch")):
        return False
    return not cls.__module__.startswith(("tokenizers", "nbddp._training", "torch.utils.data.sampler"))
