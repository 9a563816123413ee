"""A message from a rank that outlives the moment of its arrival."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbddp._transfer.memory.segment import Segment


class Reply(NamedTuple):
    rank: int
    message: Any
    segment: Segment | None
