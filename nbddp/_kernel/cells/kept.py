"""The variables of `%%ddp --keep`. Their old values in the notebook are too large to read before each cell."""

from __future__ import annotations

from collections.abc import Iterable

from nbddp._compat import internals
from nbddp._transfer.memory.buffers import CPU
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry

_LARGE = 1 << 20  # bytes


class Kept:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._glances: dict[Entry, object] = {}  # by tensor

    def watch(self, entries: Iterable[Entry]) -> None:
        """These are the old values, which only another name in the notebook can still change."""
        known = self._glances
        self._glances = {each: known.get(each) or _glance(each) for each in entries if each.kind is kinds.DENSE}

    def unchanged_memory(self) -> set[Entry]:
        """The large buffers whose tensors' versions, and a sample of whose bytes, are as they were."""
        changed = [entry for entry, glance in self._glances.items() if glance != _glance(entry)]
        unchanged = {each for entry in self._glances for each in _large_memory(entry)}
        return unchanged.difference(*map(_large_memory, changed))


def _large_memory(tensor: Entry) -> list[Entry]:
    buffers = (each for each in tensor.children if each.kind is kinds.BYTES)
    return [each for each in buffers if each.obj.nbytes >= _LARGE and each.obj.device == CPU and each.obj.valid]


def _glance(tensor: Entry) -> object:
    version = None if tensor.obj.is_inference() else internals.find(tensor.obj, "_version")
    return version, [each.obj.sample() for each in _large_memory(tensor)]
