"""The tensors in a nest of containers, such as a batch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from nbddp._devices import accelerator


def to_device(batch: Any, device: torch.device) -> Any:
    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(device, non_blocking=accelerator.is_device(device) and accelerator.traits().pins_memory)
        return item.to(device)

    return _map(batch, move, _can_move)


def map_tensors(nest: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(nest, change, torch.Tensor)


def map_leaves(nest: Any, change: Callable[[Any], Any], cls: type) -> Any:
    return _map(nest, change, lambda item: isinstance(item, cls))


def _can_move(item: Any) -> bool:
    """Tensors, and what knows how to move its own: a packed sequence, a graph batch."""
    return callable(getattr(type(item), "to", None)) and not isinstance(item, (torch.nn.Module, MutableMapping))


def _map(item: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    if is_leaf(item):
        return change(item)
    if isinstance(item, MutableMapping):
        mapping = copy.copy(item)  # a tokenizer's output keeps its class and its other attributes
        for key, value in list(item.items()):
            mapping[key] = _map(value, change, is_leaf)
        return mapping
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)._make(_map(value, change, is_leaf) for value in item)  # type: ignore[attr-defined]
    if type(item) in (list, tuple):
        return type(item)(_map(value, change, is_leaf) for value in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, _map(getattr(item, field.name), change, is_leaf))
        return record
    return item
