"""`rank_setup`."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from typing import Any, TypeVar

import xxhash

from nbddp._rank import context
from nbddp._transfer.state import code, slots

_F = TypeVar("_F", bound=Callable[[], Any])


def rank_setup(function: _F) -> _F:
    """A decorator: the function runs once on every rank, those that are up and later ones, before its next job.

    It is for what cannot be sent, such as opening a connection, or a library call that changes the process. It takes no
    arguments, and does not run in the notebook unless you call it. Define it again to have it run again, and delete it
    with `del` to end this.
    """
    body = getattr(function, "__code__", None)
    if body is None or body.co_argcount > len(function.__defaults__ or ()):
        raise TypeError("rank_setup decorates a function that takes no arguments. Write it without parentheses.")
    name = f"{slots.SETUP}{function.__module__}.{function.__qualname__}"
    if function.__name__ == "<lambda>":
        name += xxhash.xxh32_hexdigest(marshal.dumps((body.co_code, body.co_names, repr(body.co_consts))))
    code.namespace()[name] = function
    if context.current is not None:
        context.current.set_up(function)
    return function
