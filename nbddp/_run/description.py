"""What a job is. It is fixed when the user launches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Description:
    title: str
    where: str  # as in "4 ranks on GPUs 0, 1, 2, 3"
    size: int
    gpus: Sequence[int] | None = None  # by rank
    shown: Collection[int] = (0,)  # the ranks whose output appears in the cell
    is_cell: bool = False
    in_background: bool = False
    origin: str = ""  # the cell that started it; see `_kernel/origins.py`
