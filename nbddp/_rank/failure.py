"""Reports an exception to the kernel: its object if that travels, and its text and traceback in any case."""

from __future__ import annotations

import contextlib
import os
import re
import time
import types
from typing import Any

import tblib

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
)


def report(error: BaseException, mirror: Mirror, link: Link) -> None:
    at = time.time()
    from_peer = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(text_of(error)))
    with parcel.Outbox(mirror) as outbox:
        link.send(messages.Raised(describe(error, outbox), at, from_peer), outbox.segment)


def describe(error: BaseException, outbox: parcel.Outbox, depth: int = 0) -> messages.RemoteError:
    cls, text = type(error), text_of(error)
    plain = {name: value for name, value in vars(error).items() if isinstance(value, _PLAIN) or name == "__notes__"}
    forms = []
    for form in (error, Rebuilt(cls, error.args, vars(error)), Rebuilt(cls, (text,), plain)):
        with contextlib.suppress(Exception):  # the kernel makes do with the forms that it gets
            forms.append(outbox.pack(form, has=parcel.is_shared_code))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    remote_cause = describe(cause, outbox, depth + 1) if cause is not None and depth < _MOST_CAUSES else None
    frames = _user_frames(error.__traceback__)
    return messages.RemoteError(forms, cls.__name__, text, frames, remote_cause, error.__cause__ is not None)


def _user_frames(link: types.TracebackType | None) -> dict[str, Any] | None:
    kept = []
    while link is not None:
        if not link.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(link)
        link = link.tb_next
    if len(kept) > _MOST_FRAMES:
        kept[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = []
    chain = None
    for link in reversed(kept):
        chain = types.TracebackType(chain, link.tb_frame, link.tb_lasti, link.tb_lineno or 0)
    return None if chain is None else dict(tblib.Traceback(chain).as_dict())
