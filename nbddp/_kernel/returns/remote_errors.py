"""A rank's failure, as an exception in the kernel."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import TYPE_CHECKING, Any

from nbddp._devices import accelerator, nccl
from nbddp._protocol import messages
from nbddp._run import places, tracebacks
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.pickling.exceptions import text_of
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

if TYPE_CHECKING:
    from nbddp._run.run import Run

DEBUG_HINT = "`%ddp debug` opens the debugger there."
_LAST_LINES = 20

_ADVICE = {
    "Too many open files|items of ancdata": "Raise the limit with `ulimit -n` before starting Jupyter, or use "
    "nbddp.loader, whose batches hold no descriptors.",
    **nccl.ADVICE,
    "shared memory|Bus error": "Enlarge /dev/shm (--shm-size in Docker), or use nbddp.loader, which does not need it.",
}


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


def death(exited: messages.RankExited, output: str, dump: str) -> WorkerError:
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
    if accelerator.is_broken_by(output[-20_000:]):
        cause += f" Its device had reported an error. {accelerator.BROKEN_ADVICE}"
    if "Fatal Python error" in dump and (stack := places.listing(places.from_dump(dump))):
        cause += f"\nIts Python stack, with the latest call last:\n{stack.rstrip()}"
    lines = output[-20_000:].splitlines()
    last = "\n".join(f"    {line}" for line in lines[-_LAST_LINES:] if line.strip())
    who = f"rank {exited.rank}" + f", on the node {exited.node}," * bool(exited.node)
    return WorkerError(f"{who} {cause}" + (f"\nIts last output:\n{last}" if last else ""), exited.rank)


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def raised(remote: messages.RemoteError, rank: int, size: int, table: ObjectTable, segment: Segment) -> BaseException:
    """The rank's exception as its own type, with the rank's traceback."""
    error = _revive(remote, rank, table, segment)
    if isinstance(error, SystemExit):  # it would end a script without a word
        stand_in = WorkerError(f"rank {rank} called sys.exit({error.code!r}). To end early, return.", rank)
        return stand_in.with_traceback(error.__traceback__)
    error.add_note(f"Raised on rank {rank} of {size}.")
    if advice := _advice_on(remote.text):
        error.add_note(advice)
    return error


def _advice_on(text: str) -> str:
    if accelerator.is_broken_by(text):
        return accelerator.BROKEN_ADVICE
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, text)), "")


def _revive(remote: messages.RemoteError, rank: int, table: ObjectTable, segment: Segment) -> BaseException:
    error = _best_form(remote, table, segment)
    if error is None:
        error = WorkerError(f"rank {rank} raised {remote.type_name}: {remote.text}", rank)
    if remote.cause is not None:
        error.__context__ = _revive(remote.cause, rank, table, segment)
        if remote.explicit_cause:
            error.__cause__ = error.__context__
    return error.with_traceback(tracebacks.from_frames(remote.frames))


def stack_of(remote: messages.RemoteError) -> list[messages.Place]:
    return [messages.Place(frame.file, frame.line, frame.function) for frame in remote.frames]


def as_text(remote: messages.RemoteError) -> str:
    before = "" if remote.cause is None else f"{as_text(remote.cause)}\nwhich led to\n"
    return f"{before}{places.listing(stack_of(remote))}{remote.type_name}: {remote.text}"


def _best_form(remote: messages.RemoteError, table: ObjectTable, segment: Segment) -> BaseException | None:
    loaded: Any = None
    for span in remote.forms:
        with contextlib.suppress(Exception):  # a plainer form follows
            loaded = delta.unpack(table, segment, span, copy=True).value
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
