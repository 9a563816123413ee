"""Once a job is over and its models are parked, the ranks agree on which shards there are and which have changed.

Then one rank at a time may ask for whole tensors while the others help, or all write their parts to disk.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from nbddp._compat import dtensors
from nbddp._devices import backends, object_collectives
from nbddp._rank import context
from nbddp._rank.distributed import shards
from nbddp._rank.sharded import proxies, shard_files
from nbddp._rank.sharded.proxies import Key, Shard
from nbddp._storage.shard_folders import Place

_DONE = -1


class _Part(NamedTuple):
    """What one rank has of one tensor."""

    checksum: int
    has_changed: bool
    shape: tuple[int, ...]
    nbytes: int
    holders: tuple[int, ...]
    is_required: bool


class Census:
    """Making one is a collective. It keeps no shard alive."""

    def __init__(
        self, progress: Callable[[], None], *, required: Collection[Shard] = (), is_sound: bool = True
    ) -> None:
        """Raises MissingShards on all ranks if a rank lacks its part of a `required` one.

        Unless the shards are of one sound step, none counts as changed.
        """
        self._progress, own = progress, {}
        for shard in proxies.live():
            if shard.proxy is not None and not (part := dtensors.local(shard.tensor)).is_meta:
                checksum, holders = shard.own_checksum(), dtensors.holders(shard.tensor)
                facts = tuple(part.shape), part.nbytes, holders, shard in required
                own[shard.key] = _Part(checksum, checksum != shard.checksum, *facts)
                progress()
        everyones: list[dict[Key, _Part]] = object_collectives.gather(own)
        self._parts: dict[Key, dict[int, _Part]] = {}
        for key, one in {key: part for parts in reversed(everyones) for key, part in parts.items()}.items():
            if absent := [rank for rank in one.holders if key not in everyones[rank]]:
                if one.is_required:
                    raise shards.MissingShards(f"rank {absent[0]} has no shard of a model that another rank has")
                continue
            parts = self._parts[key] = {rank: everyones[rank][key] for rank in one.holders}
            if key in own and is_sound and any(each.has_changed for each in parts.values()):
                _note_change(key, own[key].checksum, hash(tuple(each.checksum for each in parts.values())))
        self._keys = list(self._parts)
        self._numbers = {key: number for number, key in enumerate(self._keys)}

    @contextlib.contextmanager
    def turn(self, rank: int) -> Iterator[None]:
        """A collective. In the block, that rank may read hollow memory. The others help it after theirs."""
        if dist.get_rank() != rank:
            yield
            while (number := self._announce(_DONE, rank)) != _DONE:
                self._join(self._keys[number], rank)
            return

        def gather(shard: Shard) -> torch.Tensor:
            if shard.key not in self._numbers:
                raise shards.MissingShards("some rank has no shard of it")
            self._announce(self._numbers[shard.key], rank)
            whole = self._join(shard.key, rank)
            assert whole is not None
            return whole

        try:
            with proxies.gathering(gather):
                yield
        finally:
            self._announce(_DONE, rank)

    def _announce(self, number: int, source: int) -> int:
        wire = torch.tensor([number], device=backends.device_for(torch.device("cpu")))
        dist.broadcast(wire, source)
        return int(wire)

    def _join(self, key: Key, target: int) -> torch.Tensor | None:
        parts, shard = self._parts[key], proxies.with_key(key)
        shapes, nbytes = {rank: each.shape for rank, each in parts.items()}, max(each.nbytes for each in parts.values())
        self._progress()
        return shards.join(shard and shard.tensor, shapes, nbytes, target)

    def store(self, is_wanted: Callable[[Shard], bool], kind: str) -> None:
        """A collective. Write the shards that rank 0 wants to a new place of this kind. All raise if one fails."""
        assert context.current is not None
        rank, checkpoint_store = context.current.rank, context.current.checkpoint_store
        own = {key: shard for key in self._keys if (shard := proxies.with_key(key)) is not None}
        keys = [key for key, shard in own.items() if is_wanted(shard)] if rank == 0 else []
        keys, place = _from_all(lambda: (keys, checkpoint_store.place(kind) if keys else None))[0]
        if not keys:
            return
        chosen = {key: own[key].tensor for key in keys if key in own}
        frozen = {key for key, each in chosen.items() if isinstance(each, nn.Parameter) and not each.requires_grad}
        assert isinstance(place, Place)
        everyones = _from_all(lambda: shard_files.write(chosen, frozen, place, rank, self._progress))
        for key, stored in shard_files.merge(everyones, place).items():
            if key in own:
                own[key].stored = stored
                own[key].show_stored()


def _note_change(key: Key, checksum: int, mark: int) -> None:
    shard = proxies.with_key(key)
    assert shard is not None
    shard.checksum, shard.mark, shard.stored = checksum, mark, None
    shard.show_stored()


def _from_all(action: Callable[[], Any]) -> list[Any]:
    try:
        outcome = action()
    except OSError as error:
        outcome = error
    everyones = object_collectives.gather(outcome)
    for each in everyones:
        if isinstance(each, OSError):
            raise each
    return everyones
