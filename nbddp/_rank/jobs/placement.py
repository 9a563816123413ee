"""Puts what the notebook adds to a model where the rank has that model. The notebook may have it on another device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from nbddp._devices import accelerator
from nbddp._rank.sharded import proxies
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.pickling.pickler import Unpickler
from nbddp._transfer.table.delta import Delivery


@contextlib.contextmanager
def keeping_models_whole(delivery: Delivery) -> Iterator[None]:
    """Around `delivery.apply`."""
    if accelerator.current() != accelerator.CPU and any(type(entry.obj) is dict for entry, _ in delivery.updates):
        delivery.loader.itemize()  # one of these may be a model's buffers
    if not delivery.loader.arrivals or accelerator.current() == accelerator.CPU:
        yield
        return
    known = [entry.obj for entry in delivery.table.entries() if issubclass(type(entry.obj), nn.Module)]
    before = {model: _devices({**_attributes(model), **_weights(model)}) for model in _models(known)}
    homes = {model: set(_devices(_weights(model)).values()) for model in before}
    yield
    for model in _models([*known, *delivery.new[1]]):
        _place(model, before.get(model, {}), homes.get(model), delivery.loader)


def _models(objects: Iterable[Any]) -> list[nn.Module]:
    modules = [obj for obj in objects if issubclass(type(obj), nn.Module) and wrappers.inner_of(obj) is None]
    return wrappers.not_submodules(modules)


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    own = ((name, each) for name, each in named if not nn.parameter.is_lazy(each) and not each.is_meta)
    return {name: each for name, each in own if proxies.of(each) is None}


def _attributes(model: nn.Module) -> dict[str, torch.Tensor]:
    """Such as a cached mask, which `Module.to` does not move."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is torch.Tensor and not value.is_meta
    }


def _devices(tensors: dict[str, torch.Tensor]) -> dict[str, torch.device]:
    return {name: tensor.device for name, tensor in tensors.items()}


def _place(model: nn.Module, before: dict[str, torch.device], was: set[torch.device] | None, loader: Unpickler) -> None:
    """`before` has the devices that its tensors had, by name, and `was` those of its weights, unless it is new."""
    weights = _weights(model)
    arrived = {name: each for name, each in {**_attributes(model), **weights}.items() if id(each) in loader.arrivals}
    now, own = set(_devices(weights).values()), accelerator.current()
    if now == {own}:
        home: torch.device | None = own
    elif was is not None:
        home = next(iter(was)) if len(was) == 1 else None  # or it is split on purpose
    else:  # a new model, which may be made of parts that the rank has moved
        has_moved_parts = any(each.device == own for name, each in weights.items() if name not in arrived)
        home = own if has_moved_parts else None
    for name, tensor in {**arrived, **(weights if home is not None and was is None else {})}.items():
        device = home if home is not None and name in weights else before.get(name)
        if device is not None and (name in weights or device == own):
            loader.move(tensor, device)
            _move(tensor, device)


def _move(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.to(device)
        tensor.grad = None if gradient is None else gradient.to(device)
