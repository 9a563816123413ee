"""Copies the variables of a failed job's frames, so that the debugger needs no rank, and no GPU memory stays taken."""

from __future__ import annotations

import contextlib
import reprlib
import time
import types
from typing import Any

import torch

from nbddp._compat import library_files
from nbddp._protocol import messages
from nbddp._rank import failure
from nbddp._rank.link import Link
from nbddp._transfer.state import code
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

_SECONDS = 0.3
_MOST_OBJECTS = 50_000  # in one variable
_MOST_BYTES = 64 << 20  # in one variable; all together may take twice that


def send(error: BaseException, table: ObjectTable, link: Link) -> None:
    frames = [frame for frame, _ in failure.user_frames(error)]
    found: list[dict[str, messages.Span | str]] = [{} for _ in frames]
    copies: dict[int, tuple[Any, messages.Span | str]] = {}
    deadline = time.monotonic() + _SECONDS
    # The user's own frames first and the innermost first, in case the time or the room runs out.
    order = sorted(range(len(frames)), key=lambda at: (library_files.is_library(frames[at].f_code.co_filename), -at))
    with delta.Outbox(table) as outbox:
        for at in order:
            for name, value in _variables(frames[at]).items():
                if id(value) not in copies:
                    copies[id(value)] = value, _copy(outbox, value, late=time.monotonic() > deadline)
                found[at][name] = copies[id(value)][1]
        link.send(messages.Locals(found), outbox.segment)


def _variables(frame: types.FrameType) -> dict[str, Any]:
    """With the notebook's globals that the frame uses, since this rank's have changed."""
    namespace = frame.f_globals
    reads = code.uses(frame.f_code).reads if namespace is code.namespace() else ()
    used = {name: namespace[name] for name in reads if name in namespace}
    own = frame.f_locals if frame.f_locals is not namespace else {}
    return {**{name: value for name, value in used.items() if not isinstance(value, types.ModuleType)}, **own}


def _copy(outbox: delta.Outbox, value: Any, *, late: bool) -> messages.Span | str:
    room = min(_MOST_BYTES, 2 * _MOST_BYTES - outbox.segment.size)
    with contextlib.suppress(Exception):
        return outbox.pack_small(value, *((20, 4096) if late else (_MOST_OBJECTS, room)))
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(Exception):  # its shape and dtype are most often what is wanted
            return outbox.pack(torch.empty(value.shape, dtype=value.dtype, device="meta"))
    return type(value).__name__ if late or isinstance(value, torch.Tensor) else reprlib.repr(value)
