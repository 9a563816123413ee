"""Reports an exception to the kernel: its object if that travels, and its text and traceback in any case."""

from __future__ import annotations

import bdb
import contextlib
import re
import time
import traceback
import types

from nbddp._compat import library_files
from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank import usage
from nbddp._rank.link import Link
from nbddp._transfer.pickling.exceptions import Rebuilt, text_of
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

_MOST_FRAMES = 100  # of a runaway recursion
_MOST_CAUSES = 8
_PLAIN = (str, int, float, bool, type(None))
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Read error \[|Socket closed|ncclRemoteError"
    r"|remote process exit|Failed to (recv|send)|connectFullMesh|Connection refused|was aborted"
    r"|Timed out waiting|pair closure"
)
_ADVICE = {  # for torch's errors that do not name their cause
    r"device meta\b|\bmeta tensor": (
        "A model on the meta device has no values until `nbddp.prepare(model, shard=True)` reads them: from its "
        "`weights=`, or from where earlier ranks left them. Call that again after the ranks have restarted."
    ),
    r"mixed torch.Tensor and DTensor": (
        "A sharded model's parameters are whole only while the model itself is called. To call another of its "
        'methods, first run `torch.distributed.fsdp.register_fsdp_forward_method(model, "name")`. To add a term over '
        "the parameters to the loss, use the optimizer's `weight_decay`, or compute it inside the model's `forward`."
    ),
}


def report(error: BaseException, table: ObjectTable, link: Link, *, fatal: bool) -> None:
    at = time.time()
    gpu = usage.gpu_memory() if is_out_of_memory(error) else None
    broke = any(isinstance(each, RuntimeError) and accelerator.is_broken_by(text_of(each)) for each in _chain(error))
    for pattern, advice in _ADVICE.items() if isinstance(error, RuntimeError) else ():
        if re.search(pattern, text_of(error)):
            error.add_note(advice)
    with delta.Outbox(table) as outbox:
        raised = messages.Raised(
            describe(error, outbox), at, lost_peer(error) and not broke, fatal or broke, gpu, broke
        )
        link.send(raised, outbox.segment)


def mention(error: BaseException, link: Link) -> None:
    """For an exception on the way out of a stop, as from a `finally` block. It must not cost the stop's results."""
    if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit) and not lost_peer(error):
        text = f"While stopping: {type(error).__name__}: {text_of(error)}\n"
        link.post(messages.Alert(text, text))


def lost_peer(error: BaseException) -> bool:
    """Whether it is a lost connection, or a framework's own exception on top of one."""
    return any(isinstance(each, RuntimeError) and _LOST_PEER.search(text_of(each)) for each in _chain(error))


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _MOST_CAUSES and (cause := chain[-1].__cause__ or chain[-1].__context__) is not None:
        chain.append(cause)
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "out of memory" in text_of(error)


def describe(error: BaseException, outbox: delta.Outbox, depth: int = 0) -> messages.RemoteError:
    cls, text = type(error), text_of(error)
    plain = {name: value for name, value in vars(error).items() if isinstance(value, _PLAIN) or name == "__notes__"}
    forms = []
    for form in (error, Rebuilt(cls, error.args, vars(error)), Rebuilt(cls, (text,), plain)):
        with contextlib.suppress(Exception):  # the kernel makes do with the forms that it gets
            forms.append(outbox.pack(form, has=delta.is_shared_code))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    remote_cause = describe(cause, outbox, depth + 1) if cause is not None and depth < _MOST_CAUSES else None
    frames = [_describe_frame(frame, line) for frame, line in user_frames(error)]
    notes = [note for note in vars(error).get("__notes__", ()) if isinstance(note, str)]
    is_explicit = error.__cause__ is not None
    return messages.RemoteError(forms, cls.__name__, text, frames, remote_cause, is_explicit, cls.__module__, notes)


def _describe_frame(frame: types.FrameType, line: int | None) -> messages.Frame:
    body, module = frame.f_code, frame.f_globals.get("__name__", "")
    return messages.Frame(body.co_filename, line or 0, body.co_qualname, body.co_firstlineno, module)


def user_frames(error: BaseException) -> list[tuple[types.FrameType, int]]:
    """Those of its traceback that are not nbddp's, each with its line."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if not is_ours(each[0])]
    if len(frames) > _MOST_FRAMES:
        frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = []
    return frames


def is_ours(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith(library_files.PACKAGE)
