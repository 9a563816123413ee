"""The state of the global generators. It imports no torch, since a node's agent reads the messages that have it."""

from __future__ import annotations

from typing import Any, NamedTuple


class Streams(NamedTuple):
    python: tuple[Any, ...]
    numpy: tuple[Any, ...] | None  # None while it is not imported
    torch: list[int]
    device: dict[str, list[int]]  # by the kind's name; empty if it was not asked for, or is not in use
