"""Tracebacks that show the user's code, on a rank or in the kernel, and none of nbddp's."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from nbddp._compat.library_files import PACKAGE, is_library
from nbddp._protocol import messages

_STUB = compile("raise LookupError", "", "exec")
_SHOWS_NOTES = (8, 15)  # the IPython of Colab and Kaggle leaves an exception's notes out


def hide_own_frames(error: BaseException) -> None:
    """Start the traceback at the user's code. A bare `raise` after this adds no frame of ours back."""
    if hasattr(error, "__notes__") and getattr(sys.modules.get("IPython"), "version_info", _SHOWS_NOTES) < _SHOWS_NOTES:
        vars(error)["_render_traceback_"] = functools.partial(_with_notes, error)
    if os.environ.get("NBDDP_TRACEBACK") == "full":
        return
    link = error.__traceback__
    # A library's frames may lie between ours, as contextlib's do. Those after our last one stay.
    while link is not None and is_library(file := link.tb_frame.f_code.co_filename):
        link = link.tb_next
        if file.startswith(PACKAGE):
            error.__traceback__ = link


def _with_notes(error: BaseException) -> list[str]:
    formatter = sys.modules["IPython"].get_ipython().InteractiveTB
    lines: list[str] = formatter.structured_traceback(type(error), error, error.__traceback__)
    return [*lines, *(note for note in error.__notes__ if not any(note in line for line in lines[-9:]))]


def from_frames(frames: list[messages.Frame], variables: Sequence[dict[str, Any]] = ()) -> types.TracebackType | None:
    """A real traceback, which IPython shows with the cells' own lines.

    Each frame runs a stub. tblib's stubs have columns and lack their function's first line, so Python
    underlines the wrong part of a line, and IPython shows the wrong lines.
    """
    chain = None
    for at, frame in reversed(list(enumerate(frames))):
        code = _STUB.replace(
            co_filename=frame.file,
            co_name=frame.function.rpartition(".")[2],
            co_qualname=frame.function,
            co_firstlineno=frame.first_line,
            co_linetable=_line_table(frame.line - frame.first_line),
        )
        try:
            if variables and frame.module in sys.modules:
                exec(code, vars(sys.modules[frame.module]), variables[at])
            exec(code, {"__name__": frame.module}, variables[at] if variables else None)
        except LookupError as marker:
            stub = marker.__traceback__.tb_next  # type: ignore[union-attr]
            assert stub is not None
            chain = types.TracebackType(chain, stub.tb_frame, stub.tb_lasti, frame.line)
    return chain


def _line_table(lines_down: int) -> bytes:
    """In CPython's format: every instruction of the stub is this far below the first line."""
    no_columns, number, digits = b"\xe8", 2 * abs(lines_down) + (lines_down < 0), bytearray()
    while number >= 64:
        number, digit = divmod(number, 64)
        digits.append(64 | digit)
    return no_columns + digits + bytes([number]) + (no_columns + b"\0") * (len(_STUB.co_code) // 2 - 1)
