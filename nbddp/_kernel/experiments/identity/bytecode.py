"""What a function's code does, apart from where its lines are."""

from __future__ import annotations

import bisect
import dis
import types
from collections.abc import Iterator
from typing import Any

# These, and the variants below, depend on the line breaks or on what else was compiled in the same file.
_PADDING = frozenset(["NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"])
_VARIANTS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_SHAPE = 0x04 | 0x08  # the flags for *args and **kwargs


def describe(code: types.CodeType) -> str:
    """Give a text that stays the same when only comments, docstrings, blank lines or the file's name change."""
    steps = list(_steps(code))
    offsets = [offset for offset, _, _ in steps]

    def place(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    listing = [
        (name, place(value) if dis.opmap.get(name) in dis.hasjrel else _constant(value)) for _, name, value in steps
    ]
    handlers = [tuple(map(place, each[:3])) for each in vars(dis.Bytecode(code))["exception_entries"]]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((parameters, code.co_argcount, code.co_flags & _SHAPE, listing, handlers))


def _steps(code: types.CodeType) -> Iterator[tuple[int, str, Any]]:
    """The offset, name and argument of each instruction that counts."""
    found = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    for at, each in enumerate(found):
        # The body of a class stores its docstring and its line.
        if any(
            near.opname == "STORE_NAME" and near.argval in ("__doc__", "__firstlineno__") for near in found[at : at + 2]
        ):
            continue
        if each.opname in _PAIRS:
            yield from ((each.offset, *part) for part in zip(_PAIRS[each.opname], each.argval, strict=True))
        elif each.opcode in dis.hasconst:  # for a call's keywords, Python 3.11's `dis` leaves out the value
            yield each.offset, each.opname, code.co_consts[each.arg or 0]
        else:
            yield each.offset, _VARIANTS.get(each.opname, each.opname), each.argval


def _constant(value: Any) -> object:
    if isinstance(value, types.CodeType):
        return describe(value)
    if isinstance(value, frozenset):  # its order depends on the process
        return sorted(map(repr, map(_constant, value)))
    return tuple(map(_constant, value)) if isinstance(value, tuple) else repr(value)
