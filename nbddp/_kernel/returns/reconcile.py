"""Merges a background run's updates with what the notebook did to the same objects while it ran.

Using a model changes it: `eval()` sets its mode, a forward pass its statistics, a backward pass its gradients. None of
that costs the training. Only a change to its parameters or layers does, since the two results cannot both hold.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._transfer.table import kinds
from nbddp._transfer.table.delta import Delivery
from nbddp._transfer.table.entries import Entry, held_by
from nbddp._transfer.table.kinds import ATOMS, Look

_MISSING = object()


class Conflicts(NamedTuple):
    left_out: list[Any]  # the objects that keep the notebook's state, and get none of the run's
    overwritten: list[Entry]  # parts of the other models that both sides changed, and that get the run's state


def reconcile(delivery: Delivery, objects: Sequence[Any]) -> Conflicts:
    """Edit the delivery's updates of these objects so that they respect the notebook's changes."""
    table = delivery.table
    tops = list(dict.fromkeys(table.entries_of(objects)))
    held = {top: set(held_by([top])) for top in tops}
    as_sent = {entry: entry.look for entries in held.values() for entry in entries if entry.look is not None}
    table.survey([top.obj for top in tops])
    held = {top: set(table.after_splits(entries)) for top, entries in held.items()}

    parameters = {top: [each for each in held[top] if _is_parameter(each, as_sent)] for top in tops}
    models = [top for top in tops if parameters[top] and isinstance(top.obj, (nn.Module, torch.Tensor))]
    of_models: set[Entry] = set().union(*(held[top] for top in models))
    edited = {
        top
        for top in models
        if any(_has_new_values(delivery, each, as_sent[each]) for each in parameters[top])
        or _has_new_layers(delivery, held[top])
    }
    weights = {entry for top in edited for entry in held[top] if entry.kind is kinds.BYTES}
    changed = edited | {top for top in tops if not weights.isdisjoint(held[top])}  # such as its optimizer
    changed.update(top for top in tops if any(entry.dirty for entry in held[top] - of_models))

    skipped: set[Entry] = set().union(*(held[top] for top in changed))
    skipped.difference_update(*(held[top] for top in tops if top not in changed))
    updates, overwritten = [], []
    for entry, state in delivery.updates:
        if entry in skipped:
            continue
        if entry.dirty and entry in of_models:
            state, is_lossless = _merged(entry, as_sent.get(entry), state)
            if not is_lossless:
                overwritten.append(entry)
        updates.append((entry, state))
    delivery.updates = updates
    return Conflicts([top.obj for top in tops if top in changed], overwritten)


def _is_parameter(entry: Entry, as_sent: Mapping[Entry, Look]) -> bool:
    if entry.kind is not kinds.DENSE or entry not in as_sent:
        return False
    _, required_grad = as_sent[entry].mark
    return required_grad or isinstance(entry.obj, nn.Parameter)


def _has_new_values(delivery: Delivery, parameter: Entry, as_sent: Look) -> bool:
    now, memory = parameter.look, as_sent.parts[0]
    if now is None or not now.mark or now.parts[0] is not memory or now.mark[0] != as_sent.mark[0]:
        return True
    return any(entry.dirty for entry in delivery.table.entries_of([memory]))


def _has_new_layers(delivery: Delivery, held: set[Entry]) -> bool:
    modules = (vars(entry.obj) for entry in held if isinstance(entry.obj, nn.Module))
    registries = (each.get(name) for each in modules for name in ("_parameters", "_modules"))
    return any(entry.dirty for entry in delivery.table.entries_of(registries))


def _merged(entry: Entry, as_sent: Look | None, arriving: Any) -> tuple[Any, bool]:
    """Give the run's state of an object with the notebook's changes on top, and whether all of those fit."""
    if as_sent is not None and entry.kind is kinds.DENSE:
        cls, memory, view, requires_grad, *rest = arriving
        if entry.obj.requires_grad != as_sent.mark[1]:
            requires_grad = entry.obj.requires_grad
        return (cls, memory, view, requires_grad, *rest), True
    if as_sent is None or entry.kind is not kinds.INSTANCE:
        return arriving, False
    before = dict(zip(as_sent.parts[:-1:2], as_sent.parts[1::2], strict=True))
    (_, here), (cls, there) = entry.kind.state(entry.obj), arriving
    merged, is_lossless = dict(there), True
    for name in {**before, **here}:
        old, own = before.get(name, _MISSING), here.get(name, _MISSING)
        if _is_same(own, old):
            continue
        if not _is_same(there.get(name, _MISSING), old):
            is_lossless &= _is_same(there.get(name, _MISSING), own)
        elif own is _MISSING:
            del merged[name]
        else:
            merged[name] = own
    return (cls, merged), is_lossless


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and bool(one == other))
