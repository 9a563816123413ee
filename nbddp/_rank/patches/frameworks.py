"""What the patches to training frameworks have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.link import Link

_shifts: dict[str, int] = {}  # what is added to each metric's steps


def record(values: Mapping[Any, Any], step: Any) -> None:
    """A framework's metrics, without what is no number. A second fit counts from 0, and is put after the first."""
    if context.current is None:  # in a script under torchrun, between two launches
        return
    journal = context.current.journal
    for name, value in values.items():
        if isinstance(name, str) and not isinstance(value, (str, bytes)):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                number = float(value.detach() if hasattr(value, "detach") else value)
                following = journal.next_step.get(name)
                if step is not None and following is not None and int(step) + _shifts.get(name, 0) < following - 1:
                    _shifts[name] = following - (int(step) > 0)
                journal.add(name, None if step is None else int(step) + _shifts.get(name, 0), number)


def forget_steps() -> None:
    _shifts.clear()


def warn_if_alone(link: Link, who: str, believed: int, advice: str) -> None:
    rank = context.current
    if rank is not None and rank.rank == 0 and believed == 1 < rank.world_size:
        link.post(
            messages.Note(
                f"{who} believes that it is alone, so each of the {rank.world_size} ranks trains by itself. {advice}"
            )
        )
