"""A hash of a variable's whole value, from the table's snapshots, to tell whether the ranks' values differ."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from nbddp._transfer.pickling import sentinels, wrappers
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry, below
from nbddp._transfer.table.object_table import ObjectTable


def digest(table: ObjectTable, value: Any) -> int:
    root = table.entry_of(value)
    if root is None:
        return xxhash.xxh3_64_intdigest(repr(_plain(value)).encode(errors="replace"))
    # DDP makes a model's buffers equal at its next forward pass, so they do not count as differing.
    replicated = [entry.obj for entry in below([root]) if _is_replicated(entry)]
    ignored = set(table.entries_of(buffer for model in replicated for buffer in model.buffers()))
    entries = below([root], lambda entry: entry not in ignored and entry.error is None)
    place = {id(entry.obj): (index,) for index, entry in enumerate(entries)}
    hasher = xxhash.xxh3_64()
    for entry in entries:
        assert entry.look is not None
        parts = [place.get(id(part)) or (None if table.entry_of(part) else _plain(part)) for part in entry.look.parts]
        hasher.update(repr((type(entry.obj).__name__, parts, entry.look.mark)).encode(errors="replace"))
    return hasher.intdigest()


def of_weights(table: ObjectTable, variables: Mapping[str, Any]) -> dict[str, int]:
    """For models and optimizers. Gradients, hooks and cached activations differ between ranks as a matter of course."""
    found = {}
    for name, value in variables.items():
        obj = wrappers.unwrap(value) if wrappers.inner_name(type(value)) else value
        if issubclass(type(obj), torch.optim.Optimizer) and "state" in vars(obj):
            parameters = [each for group in obj.param_groups for each in group["params"]]
            tensors = [*parameters, *(each for key in parameters for each in obj.state.get(key, {}).values())]
            rest = [group.get("lr") for group in obj.param_groups if not torch.is_tensor(group.get("lr"))]
        elif (
            issubclass(type(obj), torch.nn.Module)
            and "_parameters" in vars(obj)
            and any(True for _ in obj.parameters())
        ):
            replicated = (each for each in table.entries_of(obj.modules()) if _is_replicated(each))
            ignored = {id(buffer) for entry in replicated for buffer in entry.obj.buffers()}
            tensors, rest = [*obj.parameters(), *(each for each in obj.buffers() if id(each) not in ignored)], []
        else:
            continue
        entries = table.entries_of(tensors)
        memories = [child for entry in entries for child in entry.children if child.kind is kinds.BYTES]
        marks = [entry.look and entry.look.mark for entry in (*entries, *memories)]
        found[name] = xxhash.xxh3_64_intdigest(repr((marks, rest)).encode())
    return found


def _is_replicated(entry: Entry) -> bool:
    local = vars(entry.obj).get(wrappers.LOCAL) if isinstance(entry.obj, torch.nn.Module) else None
    return local is not None and bool(local.replicated)


def _plain(value: Any) -> Any:
    """Something whose repr is exact and has no address in it."""
    if type(value) is int:
        return hex(value)  # repr refuses a huge one
    if type(value) is types.CodeType:
        return value.co_code
    if (home := sentinels.home_of(value)) is not None:
        return home
    if type(value) in kinds.ATOMS or not hasattr(value, "__name__"):
        return value
    return value.__name__
