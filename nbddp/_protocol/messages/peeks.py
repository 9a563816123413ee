"""A look at the weights of a job that goes on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Peek:
    """Answer with `Peeked`."""

    place: tuple[Any, ...] | None = None  # for a sharded model: all ranks get this, and write their parts there


@dataclass
class Peeked:
    """The attached segment has the state dicts as a file, unless there is a reason why not."""

    why_not: str | None = None
    needs_all: bool = False  # they are sharded, so each rank must be asked
