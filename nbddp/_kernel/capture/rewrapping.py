"""Where ranks had a DDP wrapper and the notebook has the bare model. Later ranks wrap it again, or would drift."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code

_Options = dict[str, Any]
# By the holder's id, since a dict has no weak reference. That it still holds the model there shows it to be the same.
_attributes: dict[tuple[int, Any], tuple[weakref.ref[nn.Module], _Options]] = {}
_variables: dict[str, tuple[weakref.ref[nn.Module], _Options]] = {}
_sharded: weakref.WeakKeyDictionary[nn.Module, _Options | None] = weakref.WeakKeyDictionary()


def note_attribute(holder: Any, name: Any, options: _Options) -> None:
    if issubclass(type(model := wrappers.places_in(holder).get(name)), nn.Module):
        _attributes[id(holder), name] = weakref.ref(model), options  # type: ignore[arg-type]


def note_variables(wrapped: Mapping[str, _Options | None]) -> None:
    for name, options in wrapped.items():
        if options is not None and issubclass(type(model := code.namespace().get(name)), nn.Module):
            _variables[name] = weakref.ref(model), options  # type: ignore[arg-type]


def forget_variables(names: Any) -> None:
    for name in names:
        _variables.pop(name, None)


def attributes(sent_anew: Iterable[Any]) -> list[tuple[Any, Any, _Options]]:
    found, holders = [], {id(each): each for each in (sent_anew if _attributes else ())}
    for (key, name), (model, options) in list(_attributes.items()):
        if model() is None or (key in holders and wrappers.places_in(holders[key]).get(name) is not model()):
            del _attributes[key, name]
        elif key in holders:
            found.append((holders[key], name, options))
    return found


def variables(sent: Mapping[str, Any]) -> list[tuple[Any, str, _Options]]:
    still = {name: options for name, (model, options) in _variables.items() if model() is sent.get(name, sent)}
    return [(None, name, options) for name, options in still.items()]


def note_sharded(sharded: Mapping[str, _Options | None]) -> None:
    for name, options in sharded.items():
        if issubclass(type(model := code.namespace().get(name)), nn.Module):
            _sharded[model] = options  # type: ignore[index]


def sharded(sent: Mapping[str, Any], cell: str) -> list[tuple[Any, str, Any]]:
    """For a cell's script: the models that earlier cells have sharded, and that this one does not prepare."""
    found = []
    for model, options in list(_sharded.items()):
        names = [name for name, value in sent.items() if value is model and name.isidentifier()]
        if names and not re.search(rf"(prepare|fully_shard)\(\s*({'|'.join(names)})\b", cell):
            found.append((None, names[0], options))
    return found
