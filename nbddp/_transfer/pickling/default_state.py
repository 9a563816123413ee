"""How pickle treats an object by default, and the methods by which a class changes that."""

from __future__ import annotations

from typing import Any

PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
UNPICKLE_HOOKS = ("__setstate__", "__getnewargs__", "__getnewargs_ex__")


def halves(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Copies of the attributes in an object's `__dict__`, and of those in slots."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return dict(attributes or {}), dict(slots or {})


def set_attributes(obj: Any, state: Any) -> None:
    attributes, slots = halves(state)
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
