"""A hash of a variable's whole value, from the table's snapshots, to tell whether the ranks' values differ."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from nbddp._transfer.bulk import block, bundle
from nbddp._transfer.bulk.block import Block
from nbddp._transfer.memory import tensors
from nbddp._transfer.pickling import sentinels, wrappers
from nbddp._transfer.table import kinds
from nbddp._transfer.table.classify import Classifier
from nbddp._transfer.table.entries import Entry, below
from nbddp._transfer.table.object_table import ObjectTable


def digest(table: ObjectTable, value: Any) -> int:
    """It is the same whichever parts of the value this rank's table has in blocks."""
    root = table.entry_of(value)
    if root is None:
        return xxhash.xxh3_64_intdigest(repr(_plain(value)).encode(errors="replace"))
    # DDP makes a model's buffers equal at its next forward pass, so they do not count as differing.
    replicated = [entry.obj for entry in below([root]) if _is_replicated(entry)]
    ignored = {id(buffer) for model in replicated for buffer in model.buffers()}
    classifier, hasher, order, places = Classifier(), xxhash.xxh3_64(), list[Any](), dict[int, Any]()

    def describe(part: Any) -> Any:
        if type(part) in kinds.ATOMS:
            return _plain(part)
        if id(part) not in places:
            entry = table.entry_of(part)
            if entry is None and classifier.kind_of(part) is None:
                return _plain(part)
            is_left_out = id(part) in ignored or (entry is not None and entry.error is not None)
            places[id(part)] = None if is_left_out else (len(order),)
            order.extend([] if is_left_out else [part])
        return places[id(part)]

    describe(value)
    for obj in order:
        entry = table.entry_of(obj)
        look = entry.look if entry is not None and entry.look is not None else _look_at_node(obj, classifier)
        described, parts = [], look.parts
        if _is_scalar_in_larger_storage(obj):
            parts = (obj.item(), *parts[1:])  # in place of the storage
        for run in _runs(entry, obj, parts, classifier):
            described += [bundle.digest(run)] if isinstance(run, Block) else []
            described += map(describe, run.outside if isinstance(run, Block) else run)
        hasher.update(repr((type(obj).__name__, described, look.mark)).encode(errors="replace"))
    classifier.forget()
    return hasher.intdigest()


def _is_scalar_in_larger_storage(obj: Any) -> bool:
    """A loss such as `mse_loss` keeps a storage of the batch's size, whose other bytes may be uninitialised."""
    if type(obj) is not torch.Tensor or not tensors.is_dense(obj) or obj.is_meta or obj.dim():
        return False
    return obj.untyped_storage().nbytes() > obj.element_size()


def _look_at_node(obj: Any, classifier: Classifier) -> kinds.Look:
    """What its entry would have."""
    kind = classifier.kind_of(obj)
    if kind is None or isinstance(kind, kinds.Opaque):  # which no block holds
        return kinds.Look(())
    return kinds.Look((), obj.digest()) if kind is kinds.BYTES else kind.look(obj)


def _runs(entry: Entry | None, obj: Any, parts: Sequence[Any], classifier: Classifier) -> Iterator[Any]:
    """The parts, in blocks wherever their values allow it."""
    count = 0
    if len(parts) >= block.LONG and type(obj) in (list, tuple, dict, set) and not (entry and entry.error):
        count = len(parts) if type(obj) is dict else len(parts) - 1
    layout = (entry.layout if entry is not None else None) or []
    for number, start in enumerate(range(0, count, block.ITEMS)):
        known = layout[number] if number < len(layout) else None
        if known is not None and not known.nodes:
            yield known
        else:
            items = parts[start : min(count, start + block.ITEMS)]
            yield block.block_of(items, classifier.is_plain) or items
    yield parts[count:]


def of_weights(table: ObjectTable, variables: Mapping[str, Any]) -> dict[str, int]:
    """For models and optimizers. Gradients, hooks and cached activations differ between ranks as a matter of course."""
    found = {}
    for name, value in variables.items():
        obj = wrappers.unwrap(value) if wrappers.inner_name(type(value)) else value
        if issubclass(type(obj), torch.optim.Optimizer) and "state" in vars(obj):
            parameters = [each for group in obj.param_groups for each in group["params"]]
            held = [*parameters, *(each for key in parameters for each in obj.state.get(key, {}).values())]
            rest = [group.get("lr") for group in obj.param_groups if not torch.is_tensor(group.get("lr"))]
        elif (
            issubclass(type(obj), torch.nn.Module)
            and "_parameters" in vars(obj)
            and any(True for _ in obj.parameters())
        ):
            replicated = (each for each in table.entries_of(obj.modules()) if _is_replicated(each))
            ignored = {id(buffer) for entry in replicated for buffer in entry.obj.buffers()}
            held, rest = [*obj.parameters(), *(each for each in obj.buffers() if id(each) not in ignored)], []
        else:
            continue
        entries = table.entries_of(held)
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
