"""Runs code before or after a library's method. A method that this version of the library lacks is left alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbddp._compat import internals


def after(cls: type | None, name: str, then: Callable[..., object]) -> None:
    """After each call of a method, call `then` with the instance, the result and the arguments."""
    if (method := _method(cls, name)) is None:
        return

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        then(self, result, *args, **kwargs)
        return result

    setattr(cls, name, followed)


def before(cls: type | None, name: str, first: Callable[..., object]) -> None:
    """Before each call of a method, call `first` with the instance and the arguments."""
    if (method := _method(cls, name)) is None:
        return

    @functools.wraps(method)
    def preceded(self: Any, *args: Any, **kwargs: Any) -> Any:
        first(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    setattr(cls, name, preceded)


@torch.compiler.assume_constant_result
def compiles_one_graph() -> bool:
    """Whether the code that is being compiled allows no graph break, as with `fullgraph=True`.

    A hook that leaves the compiler's reach would then be an error. The compiler calls this once, and keeps the answer.
    """
    current = internals.find(torch, "_dynamo.symbolic_convert.InstructionTranslator.current_tx")
    try:
        translator = current()
    except (AttributeError, TypeError):  # it is not this compiler, or another form of it
        return False
    return any(getattr(translator, name, False) for name in ("one_graph", "error_on_graph_break"))


def _method(cls: type | None, name: str) -> Any:
    if cls is None:  # which has an `__init__` of its own
        return None
    return internals.find(cls, name) if name.startswith("_") and not name.endswith("__") else getattr(cls, name, None)
