"""Which cell starts a job, and whether an earlier run of that cell is still going.

An origin is `CELL/EXECUTION`. Its first part is the same in any kernel of the notebook.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import xxhash

from nbddp._kernel.folders import running


def current() -> str:
    """The origin of a job that is started now. Empty outside a kernel."""
    ipython = sys.modules.get("IPython")
    shell: Any = ipython.get_ipython() if ipython is not None and hasattr(ipython, "get_ipython") else None
    if not hasattr(getattr(shell, "kernel", None), "get_parent") or not (request := shell.kernel.get_parent("shell")):
        return ""
    metadata = request.get("metadata") or {}
    # Where the front end gives its cells no id, a cell is known by its source.
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or request["content"].get("code")
    if cell is None:  # as in a widget's callback
        return ""
    notebook = os.environ.get("JPY_SESSION_NAME") or shell.user_ns.get("__vsc_ipynb_file__") or os.getpid()
    return f"{xxhash.xxh3_64_hexdigest(ascii((notebook, cell)).encode())}/{request['header']['msg_id']}"


def notes_on_earlier_runs(origin: str) -> list[str]:
    """A cell that is run again loses the display of its last run, and most often the variable that held it."""
    if not origin:
        return []
    notes = []
    for each in running.find(f"{origin.partition('/')[0]}/"):
        if each.origin != origin:
            kind, opener = ("sweep", "list_runs") if each.is_sweep else ("run", "load_run")
            notes.append(
                f"An earlier {kind} of this cell is still going: {each.title}, {each.where}. "
                f"nbddp.{opener}({each.name!r}) shows it, and its stop() stops it."
            )
    return notes
