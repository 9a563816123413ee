"""Finds the models that optimizers step, including those that live only inside the job."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp._transfer import code, optimizers, wrappers

MOST_KEPT = 8  # a search that trains a hundred models in one job must not keep them all on the GPU


class Models:
    def __init__(self) -> None:
        self.trained: dict[nn.Module, str] = {}  # with a name from the job's own variables
        self.forgotten = 0
        self._devices: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def watch(self) -> None:
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        devices = [group["params"][0].device for group in optimizer.param_groups if group["params"]]
        if self._devices.get(optimizer) == devices:
            return
        self._devices[optimizer] = devices
        optimizers.follow_parameters(optimizer)
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for model in _outermost_owners(stepped):
            if model not in self.trained:
                self.trained[model] = _name_of(model)
        while len(self.trained) > MOST_KEPT:
            del self.trained[next(iter(self.trained))]
            self.forgotten += 1


def outermost(models: list[nn.Module]) -> list[nn.Module]:
    """Those that are no part of another, and no mere selection of another's parameters."""
    inside = {inner for model in models for inner in model.modules() if inner is not model}
    tops = [model for model in dict.fromkeys(models) if model not in inside]
    owned = {model: set(map(id, model.parameters())) for model in tops}
    return [model for model in tops if not any(set() < owned[model] < other for other in owned.values())]


def _outermost_owners(parameters: set[int]) -> list[nn.Module]:
    # Nothing leads from a parameter to its module. The search is short, since the host froze its own objects.
    modules = [obj for obj in gc.get_objects() if issubclass(type(obj), nn.Module) and "_modules" in vars(obj)]
    inside = {id(inner) for module in modules for inner in module._modules.values()}
    tops = [wrappers.unwrap(module) for module in modules if id(module) not in inside]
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
