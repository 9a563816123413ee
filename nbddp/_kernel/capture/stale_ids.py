"""Notices the `id`s that the notebook has noted down, as for a set of parameters. On a rank they match nothing."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from nbddp._supervisor.start import unless_said
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds, paths
from nbddp._transfer.table.entries import Survey
from nbddp._transfer.table.object_table import ObjectTable

_HOLDERS = (set, frozenset, dict, list, tuple)
_LOOKED_AT = 16  # items of each


def notes(
    table: ObjectTable, survey: Survey, roots: Mapping[str, Any], cell: Iterable[types.CodeType] = ()
) -> list[str]:
    """It looks only if the code that is sent calls `id`."""
    functions = (entry.obj.__code__ for entry in survey.entries if entry.kind is kinds.FUNCTION)
    if not any("id" in code.uses(each).reads for each in itertools.chain(cell, functions)):
        return []
    sent = {id(entry.obj) for entry in survey.entries}

    def has_ids(obj: Any) -> bool:
        items = itertools.islice(obj, _LOOKED_AT) if type(obj) in _HOLDERS else [obj]
        return any(type(each) is int and each in sent for each in items)

    roots = {**roots, **survey.names}
    holders = [entry for entry in survey.entries if type(entry.obj) in _HOLDERS and has_ids(entry.obj)]
    found = [*paths.paths_to(table, roots, holders).values()]
    found += (name for name, value in roots.items() if type(value) in (int, tuple) and has_ids(value))
    return unless_said(
        f"{name} holds the id() of objects in the notebook, and their copies on the ranks have other ids. Make it in "
        "the code that runs on the ranks, or go by names, as from named_parameters()."
        for name in map(paths.variable_in, found)
    )
