"""Where an object sits, in the user's own names: `train -> cfg.db -> sqlite3.Connection`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbddp._transfer.pickling import reducers
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.entries import Entry, below
from nbddp._transfer.table.object_table import ObjectTable

_MODULE_INTERNALS = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


class Unsendable(Exception):
    """An object that has to travel cannot."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


def type_name(cls: type) -> str:
    return cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"


def paths_to(table: ObjectTable, roots: Mapping[str, Any], targets: list[Entry]) -> dict[Entry, str]:
    """A shortest path to each target that the roots reach, as of the last survey."""
    came_from: dict[Entry, tuple[Entry | None, str | None]] = {}
    order: list[Entry] = []
    missing = set(targets)

    def reach(obj_entry: Entry | None, parent: Entry | None, step: str | None) -> None:
        if obj_entry is not None and obj_entry not in came_from:
            came_from[obj_entry] = parent, step
            order.append(obj_entry)
            missing.discard(obj_entry)

    for label, obj in roots.items():
        reach(table.entry_of(obj), None, label)
    for entry in order:
        if not missing:
            break
        for child in entry.children:
            reach(child, entry, None)
        for name in entry.kind.reads(entry.obj):
            reach(table.entry_of(code.namespace().get(name)), entry, f" -> {name}")

    def path(entry: Entry) -> str:
        steps = []
        while True:
            parent, step = came_from[entry]
            if step is None and parent is not None:
                step = parent.kind.path(parent.obj, entry.obj)
                if not step and entry.kind is kinds.CLASS:
                    step = f" -> {entry.obj.__name__}"
            steps.append(step or "")
            if parent is None:
                return _MODULE_INTERNALS.sub(r".\1", "".join(reversed(steps)))
            entry = parent

    return {target: path(target) for target in targets if target in came_from}


def variable_in(path: str) -> str:
    """`cfg.db`, from `train -> cfg.db`."""
    return path.rpartition(" -> ")[2]


def explain(table: ObjectTable, roots: Mapping[str, Any], entry: Entry) -> str:
    """The path to what cannot be pickled, its type, and why not."""
    assert entry.error is not None
    culprit = entry.error.culprit
    path = paths_to(table, roots, [entry]).get(entry, type_name(type(entry.obj)))
    if culprit is not entry.obj:
        path += _inside(entry.obj, culprit, 3) or ""
    name = type_name(type(culprit))
    reason = entry.error.reason
    return f"{path} -> {name}" + ("" if reason.startswith("cannot pickle") else f" ({reason})")


def _inside(obj: Any, culprit: Any, depth: int) -> str | None:
    for member in opaque.members(obj)[:1000]:
        rest = "" if member is culprit else _inside(member, culprit, depth - 1) if depth else None
        if rest is not None:
            return (kinds.KEYED if type(obj) is dict else kinds.OPAQUE).path(obj, member) + rest
    return None


def is_one_shot(entry: Entry) -> bool:
    """Whether what failed is an iterator, for which the advice differs."""
    assert entry.error is not None
    cls = type(entry.error.culprit)
    return hasattr(cls, "__next__") and "_io._IOBase" not in reducers.lineage(cls)


def why_not(table: ObjectTable, roots: Mapping[str, Any], error: Exception) -> str:
    """Explain an error from packing, by the path to its cause if there is one."""
    if isinstance(error, Unsendable):
        return explain(table, roots, error.entry)
    table.survey(roots.values())
    for entry in below(table.entries_of(roots.values())):
        if entry.error is not None:
            return explain(table, roots, entry)
    return f"{type(error).__name__}: {error}"
