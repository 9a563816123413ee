"""The IPython shell, if this process has one. Asking never imports IPython."""

from __future__ import annotations

import sys
from typing import Any


def current() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython is not None and hasattr(ipython, "get_ipython") else None


def has_front_end() -> bool:
    """A kernel, as opposed to a terminal."""
    return hasattr(current(), "kernel")
