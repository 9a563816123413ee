"""Gives a rank's modules what the notebook has put into its own, and finds what a cell has put into them."""

from __future__ import annotations

import functools
import gc
import importlib
import operator
import sys
from collections.abc import Mapping
from typing import Any

from nbddp._compat import library_files
from nbddp._protocol import messages
from nbddp._rank import context, imports
from nbddp._rank.link import Link
from nbddp._transfer.payload import Preamble
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code, slots
from nbddp._transfer.state.slots import Slot

_CACHE = type(functools.cache(len))


class Modules:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._values: dict[str, Any] = {}  # of the hidden variables, as they last went into their slots or came out
        self._originals: dict[str, Any] = {}
        self._tried: set[str] = set()  # to import

    def follow_reloads(self) -> None:
        """Before a cell's objects are loaded, since they may name what is new in a module."""
        for module in imports.outdated():
            imports.reload(module)
            for name in list(self._values):  # these go into the new module again
                if (slot := Slot.named(name)) is not None and slot.module == module:
                    del self._values[name]
                    self._originals.pop(name, None)

    def prepare(self, preamble: Preamble, variables: Mapping[str, Any]) -> None:
        assert context.current is not None
        hidden = {name: value for name, value in variables.items() if name.startswith(slots.PREFIX)}
        for module in preamble.imports:
            self._import(module)
        for module in preamble.submodules:
            if module.partition(".")[0] in sys.modules:
                self._import(module)
        for name in self._values.keys() - hidden.keys():
            del self._values[name]
            if name in self._originals and (slot := Slot.named(name)) is not None:
                slot.undo(self._originals.pop(name))
        for name, value in hidden.items():
            if (slot := Slot.named(name)) is not None and self._values.get(name, self) is not value:
                self._values[name] = value
                if not imports.is_users(slot.module):
                    self._import(slot.module)
                imports.after_import(slot.module, functools.partial(self._fill, slot))
        for cache in (each for each in gc.get_objects() if type(each) is _CACHE) if preamble.clears_caches else ():
            if not library_files.is_library(
                getattr(getattr(cache.__wrapped__, "__code__", None), "co_filename", library_files.PACKAGE)
            ):
                cache.cache_clear()
        for name, function in hidden.items():
            if name.startswith(slots.SETUP):
                context.current.set_up(function)
        for holder, name, options in preamble.to_wrap:
            _wrap(holder, name, options)

    def _import(self, module: str) -> None:
        if module not in self._tried:
            self._tried.add(module)
            try:
                importlib.import_module(module)
            except Exception as error:
                text = f"The notebook has imported {module}, and a rank cannot: {type(error).__name__}: {error}\n"
                self._link.post(messages.Alert(text, text))

    def _fill(self, slot: Slot, _: object) -> None:
        if slot.name not in self._values:
            return
        if slot.name in self._originals and slot.steps[-1].startswith(slots.MEMBER):
            slot.undo(self._originals.pop(slot.name))
        self._originals.setdefault(slot.name, slot.set(self._values[slot.name]))
        if slot.module in imports.watched:
            imports.watched[slot.module].note_changed(slot)

    def note_changes(self) -> None:
        """After a cell: assign the hidden variables of what it set in the user's modules."""
        for watched in list(imports.watched.values()):
            for slot, value in watched.changed().items():
                if self._values.get(slot.name, self) is not value:
                    code.namespace()[slot.name] = self._values[slot.name] = value


def _wrap(holder: Any, name: Any, options: dict[str, Any]) -> None:
    prepare = importlib.import_module("nbddp._training.wrapping").prepare  # by name, as the helpers build on the rank
    holder = code.namespace() if holder is None else holder
    if wrappers.inner_of(model := wrappers.places_in(holder)[name]) is None:
        (operator.setitem if isinstance(holder, (dict, list)) else setattr)(holder, name, prepare(model, **options))
