"""What `import nbddp` sets up in IPython. It imports no torch, so that the host warms beside the kernel."""

from __future__ import annotations

import os
from typing import Any

from nbddp._cluster import host
from nbddp._launch import user_modules


def _after_cell(_: object) -> None:
    user_modules.look()


def load(shell: Any) -> None:
    if _after_cell in shell.events.callbacks["post_run_cell"] or "NBDDP_RANK_OF" in os.environ:
        return
    shell.events.register("post_run_cell", _after_cell)
    user_modules.look()
    if os.environ.get("NBDDP_WARM", "1") != "0":
        host.warm()
