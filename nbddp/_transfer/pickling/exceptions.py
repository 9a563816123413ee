"""Exceptions often fail to pickle, or load with another message. These are the plainer forms to try next."""

from __future__ import annotations

import types
from typing import Any


class Rebuilt:
    """Loads as an exception of the class, without a call to its `__init__`."""

    def __init__(self, cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = cls, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error


def would_run_init(cls: Any) -> bool:
    """Whether pickle would give the exception's `args` to an `__init__` of its own, which may take others."""
    is_default = cls.__reduce__ is BaseException.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    # A builtin's own fields, such as SyntaxError's line, are set only by its __init__.
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))
    has_fields = builtin.__basicsize__ > BaseException.__basicsize__ or any(
        vars(base).get("__slots__") for base in cls.__mro__
    )
    is_made_plainly = type(cls.__new__) is types.BuiltinFunctionType
    return is_default and is_made_plainly and not has_fields and type(cls.__init__) is types.FunctionType


def reduce(error: BaseException) -> tuple[Any, ...]:
    return _rebuild, (type(error), error.args, {}), dict(vars(error)) or None


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"
