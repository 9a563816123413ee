"""What a job has made that cannot go to the notebook, and how the rest still does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from nbddp._transfer.pickling import per_process
from nbddp._transfer.state import slots
from nbddp._transfer.table import kinds, paths
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.object_table import ObjectTable
from nbddp._transfer.table.opaque import CannotPickle


def is_pending(entry: Entry) -> bool:
    return entry.dirty or not entry.shared


def stuck_among(entries: list[Entry]) -> dict[Entry, Entry]:
    """The new or changed objects that cannot go to the notebook, each with the object that is to blame."""
    pending = [entry for entry in entries if is_pending(entry)]
    for entry in pending:
        cls = type(entry.obj)
        if not entry.shared and (issubclass(cls, DistributedSampler) or hasattr(cls, "_nbddp_of_one_rank")):
            entry.error = CannotPickle(entry.obj, ValueError("it is one rank's share of the data"))
    stuck = {entry: entry for entry in pending if entry.error is not None}
    holders: dict[Entry, list[Entry]] = {}
    for entry in pending if stuck else ():
        for child in entry.children:
            holders.setdefault(child, []).append(entry)
    spreading = list(stuck)
    for entry in spreading:
        for holder in holders.get(entry, ()) if not entry.shared else ():
            if holder not in stuck:
                stuck[holder] = stuck[entry]
                spreading.append(holder)
    return stuck


def leave_out_attributes(table: ObjectTable, entries: list[Entry], roots: Mapping[str, Any]) -> list[str] | None:
    """Where one of the notebook's objects has gained such a value. Gives lines for the user, or None if none has.

    The objects must then be surveyed again.
    """
    stuck, found = stuck_among(entries), {}
    for entry in stuck:
        if entry.shared and entry.kind is kinds.INSTANCE and entry.error is None:
            held = {name: table.entry_of(value) for name, value in vars(entry.obj).items()}
            if own := {name: child for name, child in held.items() if child in stuck and not child.shared}:
                found[entry] = own
    if not found:
        return None
    roots, notes = {slots.shown(name): value for name, value in roots.items()}, []
    for entry, path in paths.paths_to(table, roots, list(found)).items():
        for name, child in found[entry].items():
            where = f"{paths.variable_in(path)}.{name}"
            if not name.startswith("_") and "._" not in where:
                why = paths.explain(table, {where: child.obj}, stuck[child])
                notes.append(f"{where} stays on the ranks, and the rest comes back: {why}.")
    for entry, own in found.items():
        per_process.leave_out(entry.obj, own)
    return notes
