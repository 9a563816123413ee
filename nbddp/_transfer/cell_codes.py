"""Runs a detached cell, on its ranks."""

from __future__ import annotations

import types
from typing import Any

from nbddp._transfer.state import code


def run(codes: list[types.CodeType]) -> Any:
    """Gives the value of the last, if that is an expression."""
    return [eval(each, code.namespace()) for each in codes][-1]
