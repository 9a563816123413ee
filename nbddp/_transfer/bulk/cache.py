"""What a kernel keeps of the long containers that its launches sent, so that an unchanged one is not packed again.

A launch's segment has its own copy of each bundle, so nothing that a job needs depends on this.
"""

from __future__ import annotations

import secrets
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbddp._transfer.bulk import offers
from nbddp._transfer.bulk.block import Block, Index
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.segment import Segment

MOST_BYTES = 1 << 30  # of all bundles
_MOST_KEPT = 32  # each takes a descriptor
_SMALLEST = 1 << 18  # bytes


@dataclass
class Kept:
    container: Any
    parts: Sequence[Any]  # as they were when it was split
    layout: list[Block | None]
    blocks: list[Block]  # those in the bundle
    index: Index
    token: str
    segment: Segment
    length: int

    @property
    def is_whole(self) -> bool:
        return len(self.blocks) == len(self.layout) - self.layout.count(None)


class Cache:
    def __init__(self) -> None:
        self._kept: dict[int, Kept] = {}  # by the container's id, with the last used last
        self._offer = offers.Offer()
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return sum(each.length for each in list(self._kept.values()))

    def find(self, container: Any) -> Kept | None:
        return self._kept.get(id(container))

    def use(self, container: Any, blocks: Sequence[Block]) -> Kept | None:
        """Its bundle, if that is of these very blocks."""
        with self._lock:
            kept = self._kept.pop(id(container), None)
            if kept is None or kept.blocks != blocks:
                return None
            self._kept[id(container)] = kept
            return kept

    def has_room_for(self, length: int) -> bool:
        return _SMALLEST <= length <= MOST_BYTES and free_memory.fits(8 * length)

    def add(
        self,
        container: Any,
        parts: Sequence[Any],
        layout: list[Block | None],
        blocks: list[Block],
        index: Index,
        length: int,
        pieces: Iterable[bytes],
    ) -> Kept:
        with self._lock:
            while self._kept and (self.nbytes + length > MOST_BYTES or len(self._kept) >= _MOST_KEPT):
                del self._kept[next(iter(self._kept))]
            token = secrets.token_hex(12)
            segment = Segment(name=offers.name_of(token))
            segment.write(length, pieces)
            kept = self._kept[id(container)] = Kept(container, parts, layout, blocks, index, token, segment, length)
            return kept

    def offer(self, tokens: Iterable[str]) -> None:
        """Have spare ranks load these, as far as they need nothing of the notebook's, and drop all others."""
        with self._lock:
            wanted = set(tokens)
            kept = (each for each in self._kept.values() if each.token in wanted)
            closed = (each for each in kept if not any(block.outside for block in each.blocks))
            self._offer.replace({each.token: (each.segment.fd, each.length) for each in closed})

    def tidy(self) -> None:
        """Let go of what the notebook has dropped or shortened."""
        if self._kept:
            with self._lock:
                self._keep_only({key for key, each in self._kept.items() if _is_in_use(each)})

    def clear(self) -> None:
        with self._lock:
            self._keep_only(set())

    def _keep_only(self, keys: set[int]) -> None:
        count, self._kept = len(self._kept), {key: each for key, each in self._kept.items() if key in keys}
        self.offer(self._offer.tokens)
        if len(keys) < count:
            free_memory.give_back()


def _references(kept: Any) -> int:
    return sys.getrefcount(kept.container)


def _is_in_use(kept: Kept) -> bool:
    alone = Kept([], (), [], [], {}, "", kept.segment, 0)
    items = len(kept.container) * (2 if isinstance(kept.container, dict) else 1)
    return _references(kept) > _references(alone) and items >= len(kept.parts) - 1


of_launches = Cache()
