"""The one way to torch's private names. A release may drop any of them, so each use says what to do without.

The exceptions are a module's `_modules` and `_parameters`, which are part of every pickled model.
"""

from __future__ import annotations

from typing import Any


def find(owner: Any, path: str, default: Any = None) -> Any:
    """`owner.path`, or `default` if this torch lacks any part of it."""
    if "." not in path:
        return getattr(owner, path, default)
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError:
        return default
    return owner
