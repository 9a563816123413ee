"""Writes the sharded models of a job that goes on, or that has failed, from a thread on each rank.

The job may be in the middle of a pass or stuck in a collective, so this leaves the modules alone and uses the store.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from nbddp._compat import dtensors, internals
from nbddp._rank import context
from nbddp._rank.sharded import proxies, shard_files
from nbddp._security import signing
from nbddp._storage import stored_tensors
from nbddp._storage.shard_folders import Place
from nbddp._transfer.pickling import wrappers

_PATIENCE = 60.0  # seconds for the other ranks to answer
_MOST_WRITING = 3600.0


class LiveCopy:
    def __init__(self, store: Any, place: Place, progress: Callable[[], None], steps: Callable[[], int]) -> None:
        assert context.current is not None
        self._store, self._place, self._progress, self._rank = store, place, progress, context.current
        self._steps, self._meetings = steps, 0

    def take(
        self,
        models: Callable[[], list[nn.Module]],
        between_steps: Callable[[], AbstractContextManager[Any]] = nullcontext,
        tries: int = 1,
    ) -> dict[nn.Module, dict[str, Any]]:
        """All ranks call this. Gives the state of each model, with StoredTensors, or raises a RuntimeError."""
        counts = []
        for _ in range(tries):
            with between_steps():
                counts = self._meet(self._steps(), _PATIENCE)
                if min(counts) == max(counts):
                    return self._write(models())
            time.sleep(0.01)  # for the ranks that are behind, which wait for nobody to make their step
        raise RuntimeError(f"the ranks had made from {min(counts):,} to {max(counts):,} optimizer steps")

    def _write(self, models: list[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
        states = list(map(_state_of, models))
        outcome: Any
        try:
            tensors = stored_tensors.leaves(states, torch.Tensor)
            frozen = [(at, key) for at, each in enumerate(models) for key in wrappers.frozen_keys(each)]
            outcome = shard_files.write(tensors, set(frozen), self._place, self._rank.rank, self._progress)
        except Exception as error:
            outcome = str(error)
        everyones = self._meet(outcome, _MOST_WRITING)
        if failed := [each for each in everyones if isinstance(each, str)]:
            raise RuntimeError(failed[0])
        stored = shard_files.merge(everyones, self._place)
        return dict(zip(models, stored_tensors.mapped(states, lambda each, path: stored.get(path, each)), strict=True))

    def _meet(self, own: Any, timeout: float) -> list[Any]:
        self._meetings += 1
        keys = [f"{self._place.folder}/{self._meetings}/{rank}" for rank in range(self._rank.world_size)]
        self._store.set(keys[self._rank.rank], bytes(signing.dumps(own)))
        deadline = time.monotonic() + timeout
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise RuntimeError("some ranks did not give their shards")
            self._progress()
            time.sleep(0.002)
        return [signing.loads(self._store.get(key), f"rank {rank}") for rank, key in enumerate(keys)]


def _state_of(model: nn.Module) -> dict[str, Any]:
    """`state_dict` would have FSDP free the gathered parameters under a pass."""
    state = {}
    for path, module in wrappers.unwrap(model).named_modules(remove_duplicate=False):
        unsaved, shards = internals.find(module, "_non_persistent_buffers_set", ()), proxies.on(module)
        for name, tensor in (*list(module._parameters.items()), *module.named_buffers(recurse=False)):
            if tensor is not None and name not in unsaved:
                own = shards[name].tensor if name in shards and not dtensors.is_sharded(tensor) else tensor
                state[wrappers.saved_key(model, f"{path}.{name}" if path else name)] = own
    return state
