"""The bar of a job that the kernel is still packing."""

from __future__ import annotations

from nbddp._compat.interruptible import uninterrupted
from nbddp._protocol import messages
from nbddp._supervisor.supervisor import Supervisor

_ID = -1  # the job's own bars have no negative ids


@uninterrupted()
def show(supervisor: Supervisor, done: int, total: int | None, text: str, closed: bool) -> None:
    supervisor.status.add_progress(0, [messages.Bar(_ID, "sending", done, total, text, closed, leave=False)], ())
    supervisor.observers.refresh()
