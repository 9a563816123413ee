"""While a job runs, lets go of the device memory that only the table still holds.

The table holds each object as it last saw it. Unpruned, it would keep the gradients that `zero_grad` drops, and the
state of an optimizer that a cell replaces, until the job is over: several times the model's size.

Letting go is always safe for the job. An object that proves to be alive after all is put back under its key.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from nbddp._devices import accelerator
from nbddp._transfer.memory import tensors
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.classify import Classifier
from nbddp._transfer.table.entries import Entry, below
from nbddp._transfer.table.kinds import ATOMS, Look
from nbddp._transfer.table.object_table import ObjectTable

_MOST_NEW = 50_000  # objects that are searched for old ones; a new dataset has millions
_GONE = object()


class Pruner:
    def __init__(
        self,
        table: ObjectTable,
        roots: Callable[[], Iterable[Any]],
        proxies: Callable[[], Mapping[int, Sequence[Any]]] = dict,
        *,
        keeps_changed: bool,
    ) -> None:
        """With `keeps_changed`, what the job changed and then dropped stays, since the notebook may still have it.

        `proxies` gives, by the id of their owner, tensors that keep device memory alive although they have none.
        """
        self._find_proxies, self._proxies = proxies, dict[int, Sequence[Any]]()
        self._table = table
        self._roots = roots
        self._keeps_changed = keeps_changed
        self._candidates: list[Entry] | None = None
        self._holders: dict[Entry, list[Entry]] = {}
        self._kept: set[Entry] = set()
        self._taken_out: list[tuple[Entry, Callable[[], Any], Entry | None]] = []  # with a tensor's memory

    def prune(self) -> bool:
        """Says whether a model was among what it let go of."""
        self._proxies = dict(self._find_proxies())
        heavy = self._leading_to_the_device()
        unused = heavy - self._in_use(heavy) - self._kept if heavy else set()
        owners, self._proxies = [entry for entry in unused if id(entry.obj) in self._proxies], {}
        if unused and self._keeps_changed:
            # An owner has the real tensors in its proxies' places, which is no change.
            self._kept.update(below(self._changed(unused.difference(below(owners)))))
            unused -= self._kept
        gone = {id(entry.obj) for entry in unused}
        for holder in {holder for entry in unused for holder in self._holders.get(entry, ())} - unused:
            if holder.obj is not None and holder.look is not None:
                holder.children = [child for child in holder.children if child not in unused]
                holder.look = Look(
                    [_GONE if id(part) in gone else part for part in holder.look.parts], holder.look.mark
                )
        for entry in unused:
            memory = next((each for each in entry.children if each.kind is kinds.BYTES and each in unused), None)
            with contextlib.suppress(TypeError):  # a list or a dict, which then comes back as a new one
                if entry.kind is not kinds.BYTES:
                    reference = TensorWeakRef if entry.kind is kinds.DENSE else weakref.ref
                    self._taken_out.append((entry, reference(entry.obj), memory))
        has_model = any(issubclass(type(entry.obj), torch.nn.Module) for entry in unused)
        for entry in unused:
            self._table.take_out(entry)
        return has_model

    def put_back_survivors(self) -> None:
        """Once the job is over."""
        for entry, reference, memory in self._taken_out:
            if (obj := reference()) is not None:
                self._table.put_back(entry, obj)
                buffer = next(iter(_parts(obj, entry.kind)), None) if memory is not None else None
                # Its key says where to write in the notebook, so it must be the very same memory.
                if memory is not None and buffer is not None and memory.look == Look((), buffer.digest()):
                    self._table.put_back(memory, buffer)
        self._taken_out = []

    def _leading_to_the_device(self) -> set[Entry]:
        if self._candidates is None:
            self._candidates = [each for each in self._table.entries() if each.kind in (kinds.DENSE, kinds.BYTES)]
        with tensors.plain_torch():
            found = [
                each for each in self._candidates if each.obj is not None and accelerator.is_device(each.obj.device)
            ]
        proxies = self._table.entries_of(each for owned in self._proxies.values() for each in owned)
        found += below(proxies, lambda each: each.kind in (kinds.DENSE, kinds.BYTES))
        if found and not self._holders:
            for entry in self._table.entries():
                for child in entry.children:
                    self._holders.setdefault(child, []).append(entry)
        heavy = set(found)
        for entry in found:
            holders = {each for each in self._holders.get(entry, ()) if each.obj is not None} - heavy
            heavy |= holders
            found += holders
        return heavy

    def _in_use(self, heavy: set[Entry]) -> set[Entry]:
        """Those that the roots lead to now, also through what the job has put around them."""
        classifier, used, new = Classifier(), set[Entry](), dict[int, Any]()
        pending = list(self._roots())
        for obj in pending:
            if type(obj) in ATOMS:
                continue
            if (entry := self._table.entry_of(obj)) is not None:
                if entry in heavy and entry not in used:
                    used.add(entry)
                    pending += self._proxies.get(id(obj), ())
                    is_hidden = isinstance(entry.kind, kinds.Opaque) or entry.kind in (kinds.CLASS, kinds.FUNCTION)
                    pending += [child.obj for child in entry.children] if is_hidden else _parts(obj, entry.kind)
            elif id(obj) not in new and len(new) < _MOST_NEW and (kind := classifier.kind_of(obj)) is not None:
                new[id(obj)] = obj
                pending += _parts(obj, kind)[:_MOST_NEW]
        classifier.forget()
        return used

    def _changed(self, unused: set[Entry]) -> list[Entry]:
        """Gradients do not count, nor does the old memory of a tensor that has new."""
        dense = [each for each in self._candidates or () if each.kind is kinds.DENSE and each.obj is not None]
        gradients = self._table.entries_of(each.look.parts[1] for each in dense if each.look and each.look.mark)
        suspects = {entry for entry in unused.difference(gradients) if entry.shared and entry.kind is not kinds.BYTES}
        memories = {child for entry in suspects for child in entry.children if child.kind is kinds.BYTES} & unused
        return [entry for entry in (*suspects, *memories) if entry.dirty or _has_changed(entry)]


def _parts(obj: Any, kind: kinds.Kind) -> Sequence[Any]:
    with contextlib.suppress(Exception):  # the survey after the job deals with what cannot be looked at
        return opaque.members(obj) if isinstance(kind, kinds.Opaque) else kind.look(obj).parts
    return ()


def _has_changed(entry: Entry) -> bool:
    if entry.look is None or entry.error is not None:
        return False
    if entry.kind is kinds.BYTES:
        return bool(entry.obj.valid and entry.look.mark != entry.obj.digest())
    if isinstance(entry.kind, kinds.Opaque):
        return True  # only pickling it would tell
    try:
        now = entry.kind.look(entry.obj)
    except Exception:
        return False
    if isinstance(entry.obj, torch.Tensor):
        now = Look((now.parts[0], entry.look.parts[1], *now.parts[2:]), now.mark)
    return not entry.look.matches(now)
