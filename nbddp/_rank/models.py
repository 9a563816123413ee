"""Finds the models that optimizers step, including those that live only inside the job."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbddp._protocol import messages
from nbddp._transfer import code, optimizers, wrappers
from nbddp._transfer.mirror import Entry
from nbddp._transfer.parcel import Outbox

MOST_KEPT = 8  # a search that trains a hundred models in one job must not keep them all on the GPU


@dataclass(slots=True)
class Stepping:
    """What is known of an optimizer in this job."""

    devices: list[torch.device] | None = None  # of its groups
    steps: int = 0


class Models:
    def __init__(self) -> None:
        self.trained: dict[nn.Module, str] = {}  # with a name from the job's own variables
        self.forgotten = 0
        self.held: set[int] = set()  # the ids of the parameters of optimizers that stepped
        self._optimizers: weakref.WeakKeyDictionary[Any, Stepping] = weakref.WeakKeyDictionary()

    def reset(self) -> None:
        self.trained, self.forgotten, self.held = {}, 0, set()
        self._optimizers.clear()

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
        for model in _outermost_owners(stepped):
            if model not in self.trained:
                self.trained[model] = _name_of(model)
        while len(self.trained) > MOST_KEPT:
            del self.trained[next(iter(self.trained))]
            self.forgotten += 1


def pack_weights(
    outbox: Outbox,
    names: Mapping[nn.Module, str],
    trained: list[nn.Module],
    has: Callable[[Entry], bool],
    gathered: Mapping[nn.Module, dict[str, Any]] = types.MappingProxyType({}),
) -> messages.Weights | str:
    """The state dicts of these models, or the reason why they cannot be sent."""
    named: dict[str, nn.Module] = {}
    for model in outermost(list(names)):
        name = names[model]
        named[name if name not in named else f"{name}_{len(named)}"] = model
    for name, model in named.items():
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            return f"{name} is sharded by FullyShardedDataParallel; return its full state dict"
    try:
        states = {name: gathered.get(model) or wrappers.bare_state_dict(model) for name, model in named.items()}
        span = outbox.pack(states, has=has)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    sharded = [name for name, model in named.items() if model in gathered]
    return messages.Weights(span, [name for name, model in named.items() if model in trained], sharded)


def outermost(models: list[nn.Module]) -> list[nn.Module]:
    """Those that are no part of another, and no mere selection of another's parameters."""
    inside = {inner for model in models for inner in model.modules() if inner is not model}
    tops = [model for model in dict.fromkeys(models) if model not in inside]
    owned = {model: set(map(id, model.parameters())) for model in tops}
    return [model for model in tops if not any(set() < owned[model] < other for other in owned.values())]


def _outermost_owners(parameters: set[int]) -> list[nn.Module]:
    # Nothing leads from a parameter to its module. The search is short, since the host froze its own objects.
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
        if not code.is_library_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    yield code.namespace()
    for frame in reversed(frames):
        yield frame.f_locals
