"""Objects that code compares by identity, such as `dataclasses.MISSING`. They travel by name."""

from __future__ import annotations

import argparse
import importlib
import sys
import weakref
from typing import Any

from torch import nn

from nbddp._compat import library_files
from nbddp._transfer.pickling.reducers import is_made_plainly
from nbddp._transfer.state import slots
from nbddp._transfer.state.glance import attributes

_singletons: weakref.WeakKeyDictionary[type, dict[int, tuple[str, str]]] = weakref.WeakKeyDictionary()
_bare_objects: dict[int, tuple[object, tuple[str, str] | None]] = {}


class _Named:
    def __init__(self, module: str, name: str) -> None:
        self._home = module, name

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, self._home


# Pickle takes a string for a value, so the one that the standard library compares by identity needs a stand-in.
SUPPRESS, SUPPRESS_BY_NAME = argparse.SUPPRESS, _Named("argparse", "SUPPRESS")


def home_of(obj: Any) -> tuple[str, str] | None:
    """The module and name of a sentinel, such as `dataclasses.MISSING`, which code compares by identity."""
    cls = type(obj)
    if cls is object:
        if id(obj) not in _bare_objects:
            modules = [(name, each) for name, each in list(sys.modules.items()) if each is not sys.modules["__main__"]]
            places = (
                (title, name)
                for title, each in modules
                for name, value in list(attributes(each).items())
                if value is obj and slots.came_with_import(title, name, obj)
            )
            _bare_objects[id(obj)] = obj, next((each for each in places if each != ("builtins", "_")), None)
        return _bare_objects[id(obj)][1]
    found = of_class(cls).get(id(obj))
    return found if found is not None and attributes(sys.modules.get(found[0])).get(found[1]) is obj else None


def of_class(cls: type) -> dict[int, tuple[str, str]]:
    if cls not in _singletons:
        own = (
            attributes(sys.modules.get(cls.__module__)) if is_made_plainly(cls) and cls.__module__ != "builtins" else {}
        )
        is_librarys = isinstance(file := own.get("__file__"), str) and library_files.is_library(file)
        named = (
            [(name, each) for name, each in list(own.items()) if type(each) is cls]
            if cls.__module__ != "__main__"
            else []
        )
        is_plain = not issubclass(cls, (nn.Module, dict, list, set, tuple))
        _singletons[cls] = {
            id(each): (cls.__module__, name) for name, each in named if is_plain and (is_librarys or _is_empty(each))
        }
    return _singletons[cls]


def _is_empty(obj: Any) -> bool:
    """An object of the user's own module is a sentinel only if its class gives it nothing to hold."""
    ordinary = {
        "__module__",
        "__dict__",
        "__weakref__",
        "__doc__",
        "__repr__",
        "__bool__",
        "__slots__",
        "__slotnames__",
    }
    own = attributes(type(obj)).keys() - {"__firstlineno__", "__static_attributes__"}
    return type(obj).__base__ is object and not attributes(obj) and own <= ordinary and "__repr__" in own


def by_name(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
