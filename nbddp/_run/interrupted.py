"""The exception for a stop by the user."""

from __future__ import annotations

from nbddp._run.run import Run
from nbddp._run.runs import Runs


class Interrupted(KeyboardInterrupt):
    """A run was stopped by an interrupt. The message says where, and `run` is its `Run`.

    For a sweep, `runs` has the trials that had begun.
    """

    __module__ = "nbddp"

    def __init__(self, message: str = "", run: Run | None = None, runs: Runs | None = None) -> None:
        super().__init__(message)
        self.run, self.runs = run, runs
