"""A rank's failure, as an exception in the kernel."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbddp._launch import places
from nbddp._protocol import messages
from nbddp._transfer import parcel
from nbddp._transfer.exceptions import text_of
from nbddp._transfer.mirror import Mirror
from nbddp._transfer.segment import Segment

if TYPE_CHECKING:
    from nbddp._launch.run import Run

_LAST_LINES = 20

_ADVICE = {
    "Too many open files|items of ancdata": "Raise the limit with `ulimit -n` before starting Jupyter, or use "
    "nbddp.loader, whose batches hold no descriptors.",
    "shared memory|Bus error": "Enlarge /dev/shm (--shm-size in Docker), or use nbddp.loader, which does not need it.",
}

_STUB = compile("raise LookupError", "", "exec")


class WorkerError(RuntimeError):
    """A rank died, or failed in a way that has no exception of its own.

    `rank` is the rank that failed first. The message gives the cause and the rank's last output.
    """

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class Interrupted(KeyboardInterrupt):
    """A run was stopped by an interrupt. The message says where, and `run` is its `Run`."""

    __module__ = "nbddp"

    def __init__(self, message: str = "", run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


def hide_own_frames(error: BaseException) -> None:
    """Start the traceback at the user's code. A bare `raise` after this adds no frame of ours back."""
    if os.environ.get("NBDDP_TRACEBACK") == "full":
        return
    link = error.__traceback__
    while link is not None and link.tb_frame.f_code.co_filename.startswith(places.PACKAGE):
        link = link.tb_next
    error.__traceback__ = link


def death(exited: messages.RankExited, output: str) -> WorkerError:
    code = exited.code
    if code is None:
        cause = f"was lost: {exited.detail}"
    elif code >= 0:
        cause = f"exited with status {code} before it had finished."
    else:
        cause = f"was killed by {_signal_name(-code)}."
    if code == -signal.SIGKILL:
        cause += (
            " That is often the system running out of memory: try a smaller batch, or fewer ranks or loader workers."
        )
    printed, crashed, dump = output[-20_000:].partition("Fatal Python error")
    if crashed and (stack := places.listing(places.from_dump(dump.partition("\n\nThread 0x")[0]))):
        cause += f"\nIts Python stack, with the latest call last:\n{stack.rstrip()}"
    lines = (printed if crashed and stack else output[-20_000:]).splitlines()
    last = "\n".join(f"    {line}" for line in lines[-_LAST_LINES:] if line.strip())
    who = f"rank {exited.rank}" + f", on the node {exited.node}," * bool(exited.node)
    return WorkerError(f"{who} {cause}" + (f"\nIts last output:\n{last}" if last else ""), exited.rank)


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def raised(remote: messages.RemoteError, rank: int, size: int, mirror: Mirror, segment: Segment) -> BaseException:
    """The rank's exception as its own type, with the rank's traceback."""
    error = _revive(remote, rank, mirror, segment)
    if isinstance(error, SystemExit):  # it would end a script without a word
        stand_in = WorkerError(f"rank {rank} called sys.exit({error.code!r}). To end early, return.", rank)
        return stand_in.with_traceback(error.__traceback__)
    error.add_note(f"Raised on rank {rank} of {size}.")
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, remote.text):
            error.add_note(advice)
    return error


def _revive(remote: messages.RemoteError, rank: int, mirror: Mirror, segment: Segment) -> BaseException:
    error = _best_form(remote, mirror, segment)
    if error is None:
        error = WorkerError(f"rank {rank} raised {remote.type_name}: {remote.text}", rank)
    if remote.cause is not None:
        error.__context__ = _revive(remote.cause, rank, mirror, segment)
        if remote.explicit_cause:
            error.__cause__ = error.__context__
    return error.with_traceback(traceback_of(remote.frames))


def as_text(remote: messages.RemoteError) -> str:
    stack = [messages.Place(frame.file, frame.line, frame.function) for frame in remote.frames]
    before = "" if remote.cause is None else f"{as_text(remote.cause)}\nwhich led to\n"
    return f"{before}{places.listing(stack)}{remote.type_name}: {remote.text}"


def traceback_of(frames: list[messages.Frame], variables: Sequence[dict[str, Any]] = ()) -> types.TracebackType | None:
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


def _best_form(remote: messages.RemoteError, mirror: Mirror, segment: Segment) -> BaseException | None:
    loaded: Any = None
    for span in remote.forms:
        with contextlib.suppress(Exception):  # a plainer form follows
            loaded = parcel.unpack(mirror, segment, span, copy=True).value
            if text_of(loaded) == remote.text:
                return loaded  # type: ignore[no-any-return]
    if loaded is None:
        return None
    # Its __str__ needs something that stayed behind. A subclass is still caught as the original.
    cls = type(loaded)
    stand_in = type(cls.__name__, (cls,), {"__str__": lambda _: remote.text, "__module__": cls.__module__})
    error: BaseException = stand_in.__new__(stand_in)  # type: ignore[call-overload]
    error.args = loaded.args
    vars(error).update(vars(loaded))
    return error
