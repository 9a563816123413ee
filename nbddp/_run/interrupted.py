"""The exception for a stop by the user."""

from __future__ import annotations

from nbddp._run.run import Run


class Interrupted(KeyboardInterrupt):
    """A run was stopped by an interrupt. The message says where, and `run` is its `Run`."""

    __module__ = "nbddp"

    def __init__(self, message: str = "", run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run
