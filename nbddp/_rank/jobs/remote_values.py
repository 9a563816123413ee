"""What a cell reports of the sharded tensors that the notebook has on the meta device, and whose values stay here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbddp._protocol import messages
from nbddp._rank.sharded import proxies
from nbddp._rank.sharded.proxies import Shard
from nbddp._storage import stored_tensors
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.object_table import ObjectTable


def shards_in(entries: Iterable[Entry]) -> dict[Entry, Shard]:
    """Those that have values."""
    found = ((entry, proxies.of(entry.obj)) for entry in entries if entry.kind is kinds.DENSE)
    return {entry: shard for entry, shard in found if shard is not None and shard.is_remote and shard.mark is not None}


def on_meta(table: ObjectTable) -> dict[int, bool]:
    """For `Changes.on_meta`."""
    found = shards_in(table.entries_of(shard.proxy for shard in proxies.live()))
    return {entry.key: shard.stored is not None for entry, shard in found.items()}


def in_place_of_proxies(states: dict[str, Any]) -> Any:
    def reference(item: Any, _: Any) -> Any:
        if (shard := proxies.behind(item)) is None or not shard.is_remote:
            return item
        return shard.stored or messages.RemoteWeight((shard.key, shard.mark), item.shape, item.dtype)

    return stored_tensors.mapped(states, reference) if proxies.live() else states


def stored() -> dict[Any, Any]:
    """For `Changes.stored`."""
    return {(shard.key, shard.mark): shard.stored for shard in proxies.live() if shard.stored is not None}
