"""Reports an exception to the kernel: its object if that travels, and its text and traceback in any case."""

from __future__ import annotations

import contextlib
import os
import re
import time
import traceback
import types
from collections.abc import Iterable

from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._transfer import parcel
from nbddp._transfer.exceptions import Rebuilt, text_of
from nbddp._transfer.mirror import Mirror

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FRAMES = 100  # of a runaway recursion
_MOST_CAUSES = 8
_PLAIN = (str, int, float, bool, type(None))
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Read error \[|Socket closed|ncclRemoteError"
    r"|remote process exit|Failed to (recv|send)|connectFullMesh|Connection refused|was aborted"
    r"|Timed out waiting|pair closure"
)


def report(error: BaseException, mirror: Mirror, link: Link, *, fatal: bool) -> None:
    at = time.time()
    from_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(text_of(error)))
    with parcel.Outbox(mirror) as outbox:
        link.send(messages.Raised(describe(error, outbox), at, from_peer, fatal), outbox.segment)


def describe(error: BaseException, outbox: parcel.Outbox, depth: int = 0) -> messages.RemoteError:
    cls, text = type(error), text_of(error)
    plain = {name: value for name, value in vars(error).items() if isinstance(value, _PLAIN) or name == "__notes__"}
    forms = []
    for form in (error, Rebuilt(cls, error.args, vars(error)), Rebuilt(cls, (text,), plain)):
        with contextlib.suppress(Exception):  # the kernel makes do with the forms that it gets
            forms.append(outbox.pack(form, has=parcel.is_shared_code))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    remote_cause = describe(cause, outbox, depth + 1) if cause is not None and depth < _MOST_CAUSES else None
    frames = user_frames(traceback.walk_tb(error.__traceback__))
    return messages.RemoteError(forms, cls.__name__, text, frames, remote_cause, error.__cause__ is not None)


def user_frames(stack: Iterable[tuple[types.FrameType, int | None]]) -> list[messages.Frame]:
    frames = [
        messages.Frame(
            code.co_filename, line or 0, code.co_qualname, code.co_firstlineno, frame.f_globals.get("__name__", "")
        )
        for frame, line in stack
        if not (code := frame.f_code).co_filename.startswith(_PACKAGE)
    ]
    if len(frames) > _MOST_FRAMES:
        frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = []
    return frames
