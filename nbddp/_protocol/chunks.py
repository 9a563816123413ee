"""What a map's ranks send of their work."""

from __future__ import annotations

from typing import NamedTuple


class ChunkResult(NamedTuple):
    """The results of consecutive items."""

    start: int
    size: int
    payload: bytes | list[bytes]  # one pickle of them all if they are plain, or else one each, so that each loads alone
    seconds: float
