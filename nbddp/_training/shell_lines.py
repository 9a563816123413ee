"""Runs a cell's top-level shell commands once on each machine, so that its ranks do not all unzip into one folder."""

from __future__ import annotations

import builtins
import importlib
from collections.abc import Callable
from typing import Any

from nbddp._rank import context
from nbddp._training import ranks, store_barrier

_NAME = "a ! line"


class MachineShell:
    """Stands for `get_ipython()` in such a line. All ranks must come to it, and all leave with its result."""

    def __init__(self) -> None:
        self._shell = vars(builtins)["get_ipython"]()

    def system(self, command: str) -> None:
        def run() -> Any:
            self._shell.system(command)
            return self._shell.user_ns.get("_exit_code")

        self._shell.user_ns["_exit_code"] = self._once(command, run)

    def getoutput(self, command: str) -> Any:
        return self._once(command, lambda: self._shell.getoutput(command))

    def run_line_magic(self, name: str, line: str) -> Any:
        return self._once(f"%{name} {line}", lambda: self._shell.run_line_magic(name, line))

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        return self._once(f"%%{name} {line}", lambda: self._shell.run_cell_magic(name, line, cell))

    def _once(self, command: str, run: Callable[[], Any]) -> Any:
        """A command whose text differs between ranks, as `!touch part{rank}` does, runs once for each text."""
        own = ranks.rank() - ranks.local_rank(), self._shell.var_expand(command)
        with context.waiting(_NAME):
            runner = store_barrier.begin(_NAME, own).index(own)
        result = run() if runner == ranks.rank() else None
        with context.waiting(_NAME):
            result = store_barrier.exchange(result)[runner]
        importlib.invalidate_caches()  # it may have installed a package
        return result
