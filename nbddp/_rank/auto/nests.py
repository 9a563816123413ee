"""The leaves of a model's arguments or outputs, or of a batch, each under its path."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch

Path = tuple[Any, ...]

_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_DEEPEST = 8  # objects may hold each other


def leaves(nest: Any, *, into_objects: bool = False, path: Path = ()) -> dict[Path, Any]:
    """`into_objects` also goes into any object's attributes, as a cache of keys and values needs."""
    if (items := _items(nest, into_objects and len(path) < _DEEPEST)) is None:
        return {path: nest}
    found = {}
    for key, item in items:
        found.update(leaves(item, into_objects=into_objects, path=(*path, key)))
    return found


def _items(nest: Any, into_objects: bool) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(nest, (torch.Tensor, torch.Size, *_OPAQUE)):
        return None
    if isinstance(nest, (list, tuple)):
        return enumerate(nest)
    if isinstance(nest, MutableMapping):
        return list(nest.items())
    if dataclasses.is_dataclass(nest):
        return [(each.name, getattr(nest, each.name)) for each in dataclasses.fields(nest)]
    return list(vars(nest).items()) if into_objects and hasattr(nest, "__dict__") else None


def replaced(nest: Any, new: Mapping[Path, Any]) -> Any:
    """A copy with these leaves. The parts that have none of them are shared."""
    if not new or () in new:
        return new.get((), nest)
    by_key: dict[Any, dict[Path, Any]] = {}
    for path, leaf in new.items():
        by_key.setdefault(path[0], {})[path[1:]] = leaf
    if isinstance(nest, tuple):
        items = [replaced(item, by_key.get(at, {})) for at, item in enumerate(nest)]
        return getattr(type(nest), "_make", type(nest))(items)
    other = copy.copy(nest)
    for key, inner in by_key.items():
        if isinstance(other, (list, MutableMapping)):
            other[key] = replaced(nest[key], inner)
        else:
            object.__setattr__(other, key, replaced(getattr(nest, key), inner))
    return other
