"""Finds the models that optimizers step, including those that live only inside the job."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._compat import library_files
from nbddp._devices import accelerator, copies
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.link import Link
from nbddp._transfer.pickling import optimizers, wrappers
from nbddp._transfer.state import code
from nbddp._transfer.table.delta import Outbox, is_shared_code
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.object_table import ObjectTable

MOST_KEPT = 8  # a search that trains a hundred models in one job must not keep them all
IS_SHARDED = "is sharded over the ranks"


@dataclass(slots=True)
class Stepping:
    """What is known of an optimizer in this job."""

    devices: list[torch.device] | None = None  # of its groups
    steps: int = 0


@dataclass
class _Trained:
    """A model on a device is held weakly. Once the job has dropped it, its weights move to the CPU."""

    name: str  # from the job's own variables
    find: Callable[[], nn.Module | None]
    model: nn.Module | None = None
    is_dropped: bool = False
    weights: dict[str, Any] | None = None
    is_stepped: bool = False  # or else it was only restored from a checkpoint

    def get(self) -> nn.Module | None:
        return self.find() if self.model is None else self.model


@dataclass
class _Keeper:
    """In a cycle with its model. So the garbage collector finds both at once, and this sees the model whole."""

    model: nn.Module
    record: _Trained

    def __del__(self) -> None:
        self.record.model, self.record.is_dropped = self.model, True


class Models:
    def __init__(self) -> None:
        self.forgotten = 0
        self.held: set[int] = set()  # the ids of the parameters of optimizers that stepped
        self._records: list[_Trained] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, Stepping] = weakref.WeakKeyDictionary()

    @property
    def trained(self) -> dict[nn.Module, str]:
        """The models that optimizers stepped or, while there are none, the trained ones that were restored."""
        return {model: each.name for each in self._foremost() if (model := each.get()) is not None}

    @property
    def restored(self) -> dict[nn.Module, str]:
        """The models that an earlier run trained, and that this one has not stepped."""
        records = (each for each in list(self._records) if not each.is_stepped)
        return {model: each.name for each in records if (model := each.get()) is not None}

    def _foremost(self) -> list[_Trained]:
        records = list(self._records)
        return [each for each in records if each.is_stepped] or records

    def is_trained(self, model: nn.Module) -> bool:
        """Whether this job trained a parameter of it, or restored one that was trained."""
        trained = self.held.union(id(each) for other in self.restored for each in other.parameters())
        return not trained.isdisjoint(map(id, model.parameters()))

    def note_restored(self, models: list[nn.Module]) -> None:
        """Count these as trained, since a resumed job may have no step left to make."""
        self._add({id(each) for model in models for each in model.parameters()}, is_stepped=False)

    @property
    def retired(self) -> list[tuple[str, dict[str, Any]]]:
        """The names and weights of the trained models that are gone."""
        return [(each.name, each.weights) for each in self._foremost() if each.weights is not None]

    def to_send(
        self, sent: Mapping[nn.Module, str]
    ) -> tuple[Mapping[nn.Module, str], list[nn.Module], list[tuple[str, dict[str, Any]]]]:
        """For `states_of`, while the job runs. Until a model is trained, the `sent` ones stand in."""
        trained, retired = self.trained, self.retired
        names = {model: sent.get(model, name) for model, name in trained.items()} or ({} if retired else sent)
        return names, list(trained), retired

    def reset(self) -> None:
        self.hold()
        self._records, self.forgotten, self.held = [], 0, set()
        self._optimizers.clear()

    def hold(self) -> None:
        """Once the job is over."""
        for record in self._records:
            if record.model is None and (model := record.find()) is not None:
                record.model, wrappers.local_of(model).keeper = model, None

    def retire_dropped(self) -> bool:
        """Says whether there were any."""
        dropped = [each for each in self._records if each.is_dropped and each.model is not None]
        for record in dropped:
            assert record.model is not None and context.current is not None
            if context.current.rank == 0:
                record.weights = _on_the_cpu(wrappers.bare_state_dict(record.model))
            record.model = None
        return bool(dropped)

    def is_new(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer not in self._optimizers

    def before_step(self, optimizer: torch.optim.Optimizer) -> Stepping:
        known = self._optimizers.get(optimizer) or self._optimizers.setdefault(optimizer, Stepping())
        devices = [group["params"][0].device for group in optimizer.param_groups if group["params"]]
        if devices != known.devices:
            known.devices = devices
            self._meet(optimizer)
        return known

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        optimizers.follow_parameters(optimizer)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.held.update(map(id, held))
        stepped = set(map(id, [parameter for parameter in held if parameter.grad is not None] or held))
        self._add(stepped, is_stepped=True)

    def _add(self, parameters: set[int], *, is_stepped: bool) -> None:
        known = {each.get(): each for each in self._records}
        for model in _outermost_owners(parameters):
            if model not in known:
                known[model] = _record(model)
                self._records.append(known[model])
            known[model].is_stepped |= is_stepped
        self.forgotten += len(self._records[:-MOST_KEPT])
        del self._records[:-MOST_KEPT]


def _record(model: nn.Module) -> _Trained:
    record = _Trained(_name_of(model), weakref.ref(model))
    # All ranks must have a sharded model when its weights are gathered, whatever their garbage collectors have found.
    if is_sharded(model) or _is_on_the_cpu(model):
        record.model = model
    else:
        wrappers.local_of(model).keeper = _Keeper(model, record)
    return record


def is_sharded(model: nn.Module) -> bool:
    has_fsdp = any(type(module).__module__.startswith("torch.distributed.fsdp") for module in model.modules())
    return has_fsdp or any(type(each).__name__ == "DTensor" for each in model.parameters())


def _is_on_the_cpu(model: nn.Module) -> bool:
    return not any(accelerator.is_device(each.device) for each in model.parameters())


def _on_the_cpu(state: dict[str, Any]) -> dict[str, Any]:
    copied = copies.Copied()
    state.update({key: copied.to_cpu(value) for key, value in state.items() if isinstance(value, torch.Tensor)})
    return state


class States(NamedTuple):
    by_name: dict[str, dict[str, Any]]
    trained: list[str]
    frozen: Mapping[str, Sequence[str]] = types.MappingProxyType({})  # each model's keys of a frozen base
    left_out: Mapping[str, str] = types.MappingProxyType({})  # other models that the job made, each with the reason


def states_of(
    names: Mapping[nn.Module, str],
    trained: list[nn.Module],
    gathered: Mapping[nn.Module, dict[str, Any]] = types.MappingProxyType({}),
    retired: Sequence[tuple[str, dict[str, Any]]] = (),
) -> States | str:
    """The state dicts of these models, or the reason why they cannot be had."""
    earlier: dict[str, dict[str, Any]] = {}
    for name, weights in retired:
        earlier[name if name not in earlier else f"{name}_{len(earlier)}"] = weights
    named: dict[str, nn.Module] = {}
    for model in outermost(list(names)):
        name = names[model]
        named[name if name not in (*earlier, *named) else f"{name}_{len(earlier) + len(named)}"] = model
    for name, model in named.items():
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            return f"{name} is sharded by FullyShardedDataParallel; return its full state dict"
        if is_sharded(model) and model not in gathered:
            return f"{name} {IS_SHARDED}"
    try:
        states = {name: gathered.get(model) or wrappers.bare_state_dict(model) for name, model in named.items()}
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return States(
        {**earlier, **states},
        [*earlier, *(name for name, model in named.items() if model in trained)],
        {name: wrappers.frozen_keys(model) for name, model in named.items()},
    )


def pack_weights(outbox: Outbox, states: States | str, has: Callable[[Entry], bool]) -> messages.Weights | str:
    """Or the reason why they cannot be sent."""
    if isinstance(states, str):
        return states
    try:
        span = outbox.pack(states.by_name, has=has)
        return messages.Weights(span, states.trained, dict(states.left_out))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def salvage(
    table: ObjectTable, link: Link, find: Callable[[], States | str], store: Callable[[States | str], None]
) -> None:
    """Send the weights of a job that will not finish. It runs in a thread, while the job may be stuck."""
    with Outbox(table) as outbox:
        outbox.progress, device = link.still_working, accelerator.current()
        try:
            accelerator.select_in_thread()
            with accelerator.on_a_new_stream(device):  # the job's may wait for a collective that will never end
                torch.zeros((), device=device).item()  # a device that is stuck or broken does not get past this
                link.send(messages.Salvaging())
                store(states := find())
                weights = pack_weights(outbox, states, is_shared_code)
        except Exception as error:
            weights = f"{type(error).__name__}: {error}"
        link.send(messages.Salvaged(weights, isinstance(weights, str) and weights.endswith(IS_SHARDED)), outbox.segment)


def outermost(models: list[nn.Module]) -> list[nn.Module]:
    """Those that are no part of another, and no mere selection of another's parameters."""
    inside = {inner for model in models for inner in model.modules() if inner is not model}
    tops = [model for model in dict.fromkeys(models) if model not in inside]
    owned = {model: set(map(id, model.parameters())) for model in tops}
    return [model for model in tops if not any(set() < owned[model] < other for other in owned.values())]


def _outermost_owners(parameters: set[int]) -> list[nn.Module]:
    # Nothing leads from a parameter to its module. The search is short, since the fork server froze its own objects.
    modules = [obj for obj in gc.get_objects() if issubclass(type(obj), nn.Module) and "_modules" in vars(obj)]
    tops = map(wrappers.unwrap, wrappers.not_submodules(modules))
    return outermost([top for top in tops if not parameters.isdisjoint(map(id, top.parameters()))])


def _name_of(model: nn.Module) -> str:
    names = {
        name: value
        for scope in _user_scopes()
        for name, value in list(scope.items())
        if issubclass(type(value), nn.Module) and name != "self" and wrappers.unwrap(value) is model
    }
    return min(names, key=lambda name: names[name] is not model, default=type(model).__name__)


def _user_scopes() -> Iterator[dict[str, Any]]:
    frames: list[types.FrameType] = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if not library_files.is_library(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    yield code.namespace()
    for frame in reversed(frames):
        yield frame.f_locals
