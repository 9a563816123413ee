"""What the kernel knows of each variable of the live ranks: above all, where its newest value is."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbddp._compat import internals
from nbddp._sync.placeholder import NOTHING
from nbddp._transfer.memory.buffers import CPU
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry

_LARGE = 1 << 20  # bytes; smaller buffers are hashed before each cell, even under --keep


class Newest(enum.Enum):
    """Where a variable's newest value is. Unless it is here, the notebook has a placeholder."""

    HERE = enum.auto()
    ON_RANKS = enum.auto()  # until the notebook uses it
    ONLY_ON_RANKS = enum.auto()  # it cannot be sent


@dataclass
class VariableState:
    newest: Newest = Newest.HERE
    stale: set[int] = field(default_factory=set)  # keys of its objects in the notebook that are newer on the ranks
    is_kept: bool = False  # named by --keep
    differs: bool = False  # between the ranks
    has_equal_weights: bool = False  # it differs only in gradients, hooks and the like
    is_wrapped: bool = False  # the ranks have a wrapper, and the notebook the bare model
    lacked_by: set[int] = field(default_factory=set)  # ranks that did not get to assign it, and never had it
    displaced: Any = NOTHING  # the notebook's own value, while the variable has a copy of another rank's
    versions: dict[Entry, object] = field(default_factory=dict)  # of its stale tensors, if it stayed under --keep


class VariableStates:
    def __init__(self) -> None:
        self._states: dict[str, VariableState] = {}

    def __getitem__(self, name: str) -> VariableState:
        """A copy of the default, for a variable with nothing to note."""
        return self._states.get(name) or VariableState()

    def edit(self, name: str) -> VariableState:
        return self._states.setdefault(name, VariableState())

    def names(self, condition: Callable[[VariableState], object]) -> list[str]:
        return sorted(name for name, state in self._states.items() if condition(state))

    def forget(self, name: str) -> None:
        self._states.pop(name, None)

    def note_arrived(self, name: str) -> None:
        """Both sides have the same value of it."""
        if (state := self._states.get(name)) is not None:
            state.newest, state.stale, state.versions = Newest.HERE, set(), {}

    def note_current(self, keys: Collection[int]) -> None:
        """Both sides have the same value of these objects, whichever variables hold them."""
        for state in self._states.values():
            if state.stale:
                state.stale.difference_update(keys)

    def stale_keys(self) -> dict[int, str]:
        """Each with a variable that holds it: one that can be pulled, if there is any."""
        ordered = sorted(self._states.items(), key=lambda item: item[1].newest is Newest.ON_RANKS)
        return {key: name for name, state in ordered for key in state.stale}

    def watch_versions(self, name: str, entries: Iterable[Entry]) -> None:
        self.edit(name).versions = {entry: _version(entry) for entry in entries if entry.kind is kinds.DENSE}

    def unread_memory(self) -> set[Entry]:
        """The large stale buffers under --keep, which a cell need not hash: what reaches them pulls them first.

        A tensor's version shows a write that came another way, as from a thread.
        """
        unread, written = set[Entry](), set[Entry]()
        for state in self._states.values():
            for tensor, version in state.versions.items():
                stale = (each for each in tensor.children if each.kind is kinds.BYTES and each.key in state.stale)
                large = [each for each in stale if each.obj.nbytes >= _LARGE and each.obj.device == CPU]
                (unread if version == _version(tensor) else written).update(large)
        return unread - written


def _version(tensor: Entry) -> object:
    return None if tensor.obj.is_inference() else internals.find(tensor.obj, "_version")
