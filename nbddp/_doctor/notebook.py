"""A notebook in the doctor's own process."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import nbddp


class Notebook:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def run(self, cell: str) -> Any:
        """Gives a plain cell's last value, or raises the cell's error."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            outcome = self._shell.run_cell(textwrap.dedent(cell).strip())
        outcome.raise_error()
        return outcome.result

    def on_ranks(self, cell: str, options: str = "") -> None:
        self.run(f"%%ddp {options}\n{textwrap.dedent(cell)}")

    def error_on_ranks(self, cell: str) -> Exception:
        try:
            self.on_ranks(cell)
        except Exception as error:
            return error
        raise AssertionError("a cell that must fail did not")


@contextlib.contextmanager
def opened(folder: str, **variables: Any) -> Iterator[Notebook]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main, os.environ["NBDDP_DISPLAY"] = sys.modules["__main__"], "none"
    shell = InteractiveShell.instance(
        config=Config(HistoryManager={"enabled": False}), ipython_dir=folder, cache_size=0
    )
    nbddp.load_ipython_extension(shell)
    shell.push(variables)
    notebook = Notebook(shell)
    try:
        yield notebook
    finally:
        notebook.run("%ddp stop")
        sys.modules["__main__"] = main
