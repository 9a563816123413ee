"""Sharded weights that the notebook has on the meta device. The ranks write them to disk when they are first read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from nbddp._protocol import messages
from nbddp._storage import stored_tensors
from nbddp._storage.stored_tensors import StoredTensor
from nbddp._sync.replica import Replica
from nbddp._transfer.state import code, slots
from nbddp._transfer.table.entries import held_by


class MetaVariables:
    """The variables that have such weights."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._is_on_disk: dict[int, bool] = {}  # by each tensor's key
        self._told_of: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def note(self, on_meta: dict[int, bool]) -> None:
        self._is_on_disk = on_meta

    def _holding(self, keys: Collection[int]) -> list[str]:
        if not keys:
            return []
        return [name for name in self._replica if any(each.key in keys for each in held_by(self._replica.held([name])))]

    def names(self) -> list[str]:
        return self._holding(self._is_on_disk)

    def unsaved(self, among: Iterable[Any] | None = None) -> list[str]:
        """Those whose values only the ranks have, or of those the ones that hold any of these objects."""
        keys = {key for key, is_on_disk in self._is_on_disk.items() if not is_on_disk}
        if among is not None and keys:
            keys &= {entry.key for entry in self._replica.table.entries_of(among)}
        return self._holding(keys)

    def new_models(self) -> list[str]:
        """One name for each model that no earlier call gave."""
        found = []
        for name in sorted(self.names(), key=lambda name: name != "model"):
            model: Any = code.namespace().get(name)
            if issubclass(type(model), torch.nn.Module) and slots.shown(name) == name and model not in self._told_of:
                self._told_of.update(model.modules())
                found.append(name)
        return found


class _Awaited:
    def __init__(self, weight: messages.RemoteWeight, store: Callable[[], None]) -> None:
        self.token, self.shape, self.dtype = weight.token, weight.shape, weight.dtype
        self.stored: StoredTensor | None = None
        self._store = store

    def __repr__(self) -> str:
        return repr(self.stored) if self.stored else f"<{list(self.shape)}, on the ranks>"

    def _on_disk(self) -> StoredTensor:
        if self.stored is None:
            self._store()
        if self.stored is None:
            raise RuntimeError(
                "This run's weights stayed sharded on the ranks, which have since trained on or lost them. To keep "
                "those of one moment, call nbddp.save or nbddp.save_weights in the cell."
            )
        return self.stored

    def read(self) -> torch.Tensor:
        return self._on_disk().read()

    def copy_into(self, target: torch.Tensor) -> None:
        self._on_disk().copy_into(target)


class RemoteWeights:
    """Stands for them in the `Run` of a cell."""

    def __init__(self) -> None:
        self.store: Callable[[], None] = lambda: None  # has the ranks write their shards
        self._awaited: weakref.WeakSet[_Awaited] = weakref.WeakSet()

    def awaiting(self, states: Any) -> Any:
        def awaited(item: Any, _: Any) -> Any:
            if not isinstance(item, messages.RemoteWeight):
                return item
            self._awaited.add(made := _Awaited(item, lambda: self.store()))
            return made

        return stored_tensors.mapped(states, awaited)

    def note_stored(self, stored: Mapping[Any, StoredTensor]) -> None:
        for each in list(self._awaited):
            each.stored = each.stored or stored.get(each.token)
