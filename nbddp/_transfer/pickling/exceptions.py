"""Exceptions often fail to pickle, or load with another message. These are the plainer forms to try next."""

from __future__ import annotations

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


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"
