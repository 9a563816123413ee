"""Attributes that belong to one process. They are left out of what is sent, and each side keeps its own."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

# accelerate's mark, with which it would never wrap the model in DDP again, and its autocast around `forward`.
_ACCELERATES = ("_is_accelerate_prepared", "_original_forward")
_LIGHTNINGS = ("trainer", "_trainer", "_fabric", "_fabric_optimizers")
MARKS = frozenset([*_ACCELERATES, *_LIGHTNINGS])
_left_out: dict[int, tuple[Any, dict[str, Any]]] = {}  # by the object's id, for as long as they have these values


class Own:
    """In an object's state, stands for the receiver's own value of the attribute."""


def leave_out(obj: Any, names: Iterable[str]) -> None:
    """On a rank, for values that cannot be sent."""
    _left_out.setdefault(id(obj), (obj, {}))[1].update({name: vars(obj)[name] for name in names})


def has_left_out(obj: Any) -> bool:
    return id(obj) in _left_out


def forget(objects: Iterable[Any]) -> None:
    for obj in objects if _left_out else ():
        _left_out.pop(id(obj), None)


def _is_lightnings(obj: Any) -> bool:
    return any(base.__name__ in ("LightningModule", "LightningDataModule") for base in type(obj).__mro__)


def _without_autocast(forward: Any) -> Any:
    """Each `prepare` puts its autocast around the last one's, which it then takes for the original."""
    while True:
        function = forward.__func__ if type(forward) is types.MethodType else forward
        converter = getattr(function, "__wrapped__", None)
        if type(converter).__name__ != "ConvertOutputsToFp32":
            return forward
        inner = converter.model_forward.__wrapped__  # type: ignore[union-attr]
        forward = inner if function is forward else types.MethodType(inner, forward.__self__)


def without(obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of a copy of its attributes."""
    if not MARKS.isdisjoint(attributes):
        attributes.pop("_is_accelerate_prepared", None)
        if (original := attributes.pop("_original_forward", None)) is not None:
            attributes["forward"] = original = _without_autocast(original)
            if type(original) is types.MethodType and original.__func__ is getattr(type(obj), "forward", None):
                del attributes["forward"]
        attributes.update({name: Own for name in _LIGHTNINGS if name in attributes} if _is_lightnings(obj) else {})
    for name, value in _left_out[id(obj)][1].items() if id(obj) in _left_out else ():
        if attributes.get(name, Own) is value:
            attributes[name] = Own
    return attributes


def for_a_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    own = [name for name, each in attributes.items() if each is Own]
    return {**attributes, **{name: [] if name == "_fabric_optimizers" else None for name in own}}


def with_own(obj: Any, arriving: dict[str, Any]) -> dict[str, Any]:
    """The attributes that an object gets from the other side's state."""
    own = vars(obj)
    kept = [name for name in _ACCELERATES if name in own] + (["forward"] if "_original_forward" in own else [])
    kept += [name for name in (_left_out[id(obj)][1] if id(obj) in _left_out else ()) if name not in arriving]
    kept += [name for name, value in arriving.items() if value is Own]
    merged = {name: value for name, value in arriving.items() if value is not Own}
    return {**merged, **{name: own[name] for name in kept if name in own}}
