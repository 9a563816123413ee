"""Builds a class that is sent by value, past the hooks that ran when it was defined.

It is made empty and then filled. So `__init_subclass__` and a metaclass would see it without its body and its keywords,
and count or register it again.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from nbddp._compat.library_files import is_library
from nbddp._transfer.state import code

_lock = threading.RLock()


class _Hook(NamedTuple):
    owner: type
    name: str
    value: Any


class _PassedOver:
    """Stands in a hook's place, and gives this thread the next class's."""

    def __init__(self, hook: _Hook) -> None:
        self._hook, self._thread = hook, threading.get_ident()

    def __get__(self, instance: Any, cls: type) -> Any:
        if threading.get_ident() != self._thread:
            return self._hook.value.__get__(instance, cls)
        if self._hook.name == "__init__" and issubclass(self._hook.owner, enum.Enum):
            return lambda *_: None  # the next may be object's, which takes no value
        return getattr(super(self._hook.owner, cls if instance is None else instance), self._hook.name)


def make_empty(make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    """The arguments are cloudpickle's, for a class or an enum.

    What the user's hooks did to the notebook and to the user's modules is sent. A hook in such a module still runs if
    it can, since what it does to a library is not seen. A library's hooks always run.
    """
    bases: Any = types.resolve_bases(next(each for each in arguments if type(each) is tuple))
    metaclass = arguments[0] if isinstance(arguments[0], type) else type(bases[-1])
    with _lock:
        hooks = [*_users(bases, "__init_subclass__"), *_users([metaclass], "__prepare__", "__new__", "__init__")]
        if issubclass(metaclass, enum.EnumType):  # its members' attributes are sent
            hooks += (hook for hook in _users(bases, "__init__") if issubclass(hook.owner, enum.Enum))
        sent = [hook for hook in hooks if code.travels_by_value(hook.owner)]
        if len(sent) < len(hooks):  # try with those of the user's modules
            with contextlib.suppress(Exception), _without(sent):
                return make(*arguments)
        with _without(hooks):
            return make(*arguments)


def fill(cls: type, setter: Callable[[type, Any], object], state: Any) -> None:
    """A class's body does not go through its metaclass's `__setattr__` either."""
    with _lock, _without(_users([type(cls)], "__setattr__")):
        setter(cls, state)


def _users(classes: Iterable[type], *names: str) -> Iterator[_Hook]:
    """Of these classes and their bases."""
    for owner, name in itertools.product({base: None for cls in classes for base in cls.__mro__}, names):
        value = vars(owner).get(name)
        function = getattr(value, "__func__", value)
        if type(function) is types.FunctionType and not is_library(function.__code__.co_filename):
            yield _Hook(owner, name, value)


@contextlib.contextmanager
def _without(hooks: Iterable[_Hook]) -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        for hook in hooks:
            afterwards.callback(type.__setattr__, *hook)
            type.__setattr__(hook.owner, hook.name, _PassedOver(hook))
        yield
