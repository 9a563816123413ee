"""How the fork server starts a rank. The kernel and the fork server must agree on it."""

from __future__ import annotations

import os
import sys


def uses_exec() -> bool:
    """Where a fork of a process that has loaded torch is unsafe, or where the user asks."""
    return os.environ.get("NBDDP_START_METHOD", "fork" if sys.platform == "linux" else "exec") == "exec"
