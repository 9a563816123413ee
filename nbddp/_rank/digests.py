"""A hash of a variable's whole value, from the table's snapshots, to tell whether the ranks' values differ."""

from __future__ import annotations

import types
from typing import Any

import torch
import xxhash

from nbddp._transfer import kinds, wrappers
from nbddp._transfer.mirror import Entry, Mirror, below


def digest(mirror: Mirror, value: Any) -> int:
    root = mirror.entry_of(value)
    if root is None:
        return xxhash.xxh3_64_intdigest(repr(_plain(value)).encode(errors="replace"))
    # DDP makes a model's buffers equal at its next forward pass, so they do not count as differing.
    replicated = [entry.obj for entry in below([root]) if _is_replicated(entry)]
    ignored = set(mirror.entries_of(buffer for model in replicated for buffer in model.buffers()))
    entries = below([root], lambda entry: entry not in ignored and entry.error is None)
    place = {id(entry.obj): (index,) for index, entry in enumerate(entries)}
    hasher = xxhash.xxh3_64()
    for entry in entries:
        assert entry.look is not None
        parts = [place.get(id(part)) or (None if mirror.entry_of(part) else _plain(part)) for part in entry.look.parts]
        hasher.update(repr((type(entry.obj).__name__, parts, entry.look.mark)).encode(errors="replace"))
    return hasher.intdigest()


def _is_replicated(entry: Entry) -> bool:
    local = vars(entry.obj).get(wrappers.LOCAL) if isinstance(entry.obj, torch.nn.Module) else None
    return local is not None and bool(local.replicated)


def _plain(value: Any) -> Any:
    """Something whose repr is exact and has no address in it."""
    if type(value) is int:
        return hex(value)  # repr refuses a huge one
    if type(value) is types.CodeType:
        return value.co_code
    if type(value) in kinds.ATOMS or not hasattr(value, "__name__"):
        return value
    return value.__name__
