"""A look at the weights of a job that goes on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Peek:
    """Answer with `Peeked`."""


@dataclass
class Peeked:
    """The attached segment has the state dicts as a file, unless there is a reason why not."""

    why_not: str | None = None
