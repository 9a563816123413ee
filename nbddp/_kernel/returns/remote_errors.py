"""A rank's failure, as an exception in the kernel."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from nbddp._devices import accelerator, nccl
from nbddp._kernel.gpus import gpu_holders
from nbddp._protocol import messages
from nbddp._run import tracebacks
from nbddp._run.errors import WorkerError
from nbddp._supervisor.decisions.failures import Failure
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.pickling.exceptions import text_of
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

DEBUG_HINT = "`%ddp debug` opens the debugger there."

_ADVICE = {
    "Too many open files|items of ancdata": "Raise the limit with `ulimit -n` before starting Jupyter, or use "
    "nbddp.loader, whose batches hold no descriptors.",
    **nccl.ADVICE,
    "shared memory|Bus error": "Enlarge /dev/shm (--shm-size in Docker), or use nbddp.loader, which does not need it.",
}


def error_for(
    failure: Failure, table: ObjectTable, idle_on: Callable[[int], dict[int, int]] = lambda _: {}
) -> BaseException:
    """`idle_on` gives the memory that other ranks of this kernel hold on a GPU, by process id."""
    if failure.raised is None:
        return WorkerError(failure.text, failure.rank)
    rank, message, _ = failure.raised
    error = _raised(message.error, rank, failure.size, table, failure.raised.memory)
    if message.gpu is not None:
        idle = idle_on(failure.gpu)
        error.add_note(gpu_holders.explain(message.gpu, failure.gpu, rank, failure.pids, idle, here=failure.is_here))
    return error


def _raised(remote: messages.RemoteError, rank: int, size: int, table: ObjectTable, segment: Segment) -> BaseException:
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
