"""A patch to multiprocessing, in ranks only, for loader workers that are spawned and not forked.

Such a worker gets its dataset through plain pickle, which sends a class as a name, and a fresh
interpreter has none of the notebook's classes.
"""

from __future__ import annotations

import types
from multiprocessing import context, reduction
from typing import Any

from nbddp._transfer.state import code
from nbddp._transfer.table import delta


def _reducer_override(_: object, obj: Any) -> Any:
    if context.get_spawning_popen() is None:
        return NotImplemented
    is_local_class = isinstance(obj, type) and code.travels_by_value(obj)
    if is_local_class or (type(obj) is types.FunctionType and not code.importable(obj)):
        return delta.loads, (delta.dumps(obj),)
    return NotImplemented


def install() -> None:
    reduction.ForkingPickler.reducer_override = _reducer_override  # type: ignore[method-assign]
