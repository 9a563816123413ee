"""Where ranks had a DDP wrapper and the notebook has the bare model. Later ranks wrap it again, or would drift."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from nbddp._transfer import code

_Options = dict[str, Any]
_attributes: dict[tuple[int, str], tuple[weakref.ref[Any], weakref.ref[nn.Module], _Options]] = {}
_variables: dict[str, tuple[weakref.ref[nn.Module], _Options]] = {}


def note_attribute(holder: Any, name: str, options: _Options) -> None:
    with contextlib.suppress(TypeError, AttributeError):  # no weak reference can be had; the check for drift remains
        _attributes[id(holder), name] = weakref.ref(holder), weakref.ref(getattr(holder, name)), options


def note_variables(wrapped: Mapping[str, _Options | None]) -> None:
    for name, options in wrapped.items():
        if options is not None and issubclass(type(model := code.namespace().get(name)), nn.Module):
            _variables[name] = weakref.ref(model), options  # type: ignore[arg-type]


def forget_variables(names: Any) -> None:
    for name in names:
        _variables.pop(name, None)


def attributes(is_sent_anew: Callable[[Any], bool]) -> list[tuple[Any, str, _Options]]:
    found = []
    for (key, name), (holder, model, options) in list(_attributes.items()):
        if holder() is None or model() is None or getattr(holder(), name, None) is not model():
            del _attributes[key, name]
        elif is_sent_anew(holder()):
            found.append((holder(), name, options))
    return found


def variables(sent: Mapping[str, Any]) -> list[tuple[Any, str, _Options]]:
    still = {name: options for name, (model, options) in _variables.items() if model() is sent.get(name, sent)}
    return [(None, name, options) for name, options in still.items()]
