"""The user's subclasses of builtin types, such as a replay buffer that is a deque.

Pickle would build them with their own `__init__`, `append` or `__setitem__`, a second time, and drops the attributes
of some. Here they are read and written through the builtin type alone.
"""

from __future__ import annotations

import collections
import copyreg
import sys
import types
from typing import Any

from nbddp._compat.library_files import is_library
from nbddp._transfer.pickling.default_state import PICKLE_HOOKS, UNPICKLE_HOOKS, halves, set_attributes
from nbddp._transfer.state import code

_DICTS = (collections.OrderedDict, collections.defaultdict, dict)
_CONTAINERS = (*_DICTS, list, collections.deque, set)
_VALUES = (tuple, frozenset, str, bytes, int, float, complex)
_PICKLING = frozenset(PICKLE_HOOKS + UNPICKLE_HOOKS)


def builtin_under(cls: type) -> Any:
    """None unless the class is the user's, and says nothing on how it is pickled."""
    base: Any = next((each for each in (*_CONTAINERS, *_VALUES) if issubclass(cls, each)), None)
    if base is None and not _cannot_be_made_blank(cls):
        return None
    base = base or object
    # A named tuple gives its fields to `__new__`, which is right only for its own.
    named = (each for each in cls.__mro__ if "_fields" in vars(each) and each.__new__ is not cls.__new__)
    return base if _leaves_pickling_to(cls, {*base.__mro__, collections.Counter, *named}) else None


def _cannot_be_made_blank(cls: type) -> bool:
    """Its `__new__` needs arguments, and pickle has none to give."""
    new: Any = cls.__new__
    needs = type(new) is types.FunctionType and new.__code__.co_argcount - len(new.__defaults__ or ()) > 1
    return needs and not any(type(vars(each).get("__new__")) is types.BuiltinFunctionType for each in cls.__mro__[:-1])


def is_array(cls: type) -> bool:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return ndarray is not None and issubclass(cls, ndarray) and _leaves_pickling_to(cls, {ndarray, object})


def _leaves_pickling_to(cls: type, bases: set[type]) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_users = code.travels_by_value(cls) or (type(file) is str and not is_library(file))
    own = (each for each in cls.__mro__ if each not in bases)
    return is_users and cls not in copyreg.dispatch_table and all(_PICKLING.isdisjoint(vars(each)) for each in own)


def reduce(obj: Any, base: Any) -> tuple[Any, ...]:
    content: Any = None
    if base in _DICTS:
        keys = list(base.__iter__(obj))
        content = keys, [dict.__getitem__(obj, key) for key in keys]
        content += (obj.default_factory,) if base is collections.defaultdict else ()
    elif base in _CONTAINERS:
        content = list(base.__iter__(obj))
    state = base, content, *halves(object.__getstate__(obj))
    return empty, (type(obj), base, *_fixed(obj, base)), state, None, None, fill


def _fixed(obj: Any, base: Any) -> tuple[Any, ...]:
    """What cannot change once the object exists."""
    if base is collections.deque:
        return (), obj.maxlen
    if base in (tuple, frozenset):
        return (list(base.__iter__(obj)),)
    return tuple(base.__getnewargs__(obj)) if base in _VALUES else ()


def empty(cls: type, base: Any, *fixed: Any) -> Any:
    obj = base.__new__(cls, *fixed)
    if base is collections.deque:
        base.__init__(obj, *fixed)
    return obj


def fill(obj: Any, state: tuple[Any, ...]) -> None:
    """Also for an object that is in use."""
    base, content, own, slots = state
    if base in _DICTS:
        base.clear(obj)
        for key, value in zip(*content[:2], strict=True):
            base.__setitem__(obj, key, value)
        if base is collections.defaultdict:
            object.__setattr__(obj, "default_factory", content[2])
    elif base in _CONTAINERS:
        base.clear(obj)
        (base.update if base is set else base.extend)(obj, content)
    if type(obj).__dictoffset__:
        object.__getattribute__(obj, "__dict__").clear()
    for name in halves(object.__getstate__(obj))[1].keys() - slots.keys():
        object.__delattr__(obj, name)
    set_attributes(obj, (own, slots))


def reduce_array(array: Any) -> tuple[Any, ...] | None:
    if not (own := getattr(array, "__dict__", None)):
        return None
    make, arguments, state = array.__reduce__()
    return make, arguments, (state, dict(own)), None, None, _fill_array


def _fill_array(array: Any, state: tuple[Any, ...]) -> None:
    array.__setstate__(state[0])
    vars(array).update(state[1])
