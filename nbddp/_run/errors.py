"""The two public exceptions."""

from __future__ import annotations

from nbddp._run.run import Run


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
