"""The exception for a failure that has none of its own."""

from __future__ import annotations


class WorkerError(RuntimeError):
    """A rank died, or failed in a way that has no exception of its own.

    `rank` is the rank that failed first. The message gives the cause and the rank's last output.
    """

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
