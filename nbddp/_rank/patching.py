"""What the patches to libraries have in common. A method that this version of a library lacks is left alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.link import Link

_shifts: dict[str, int] = {}


def after(cls: type | None, name: str, then: Callable[..., None]) -> None:
    """After each call of a method, call `then` with the instance, the result and the arguments."""
    if (method := getattr(cls, name, None)) is None:
        return

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        then(self, result, *args, **kwargs)
        return result

    setattr(cls, name, followed)


def before(cls: type | None, name: str, first: Callable[..., None]) -> None:
    """Before each call of a method, call `first` with the instance and the arguments."""
    if (method := getattr(cls, name, None)) is None:
        return

    @functools.wraps(method)
    def preceded(self: Any, *args: Any, **kwargs: Any) -> Any:
        first(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    setattr(cls, name, preceded)


def record(values: Mapping[Any, Any], step: Any) -> None:
    """A framework's metrics, without what is no number. A second fit counts from 0, and is put after the first."""
    assert context.current is not None
    journal = context.current.journal
    for name, value in values.items():
        if isinstance(name, str) and not isinstance(value, (str, bytes)):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                number, following = (
                    float(value.detach() if hasattr(value, "detach") else value),
                    journal.next_step.get(name),
                )
                if step is not None and following is not None and int(step) + _shifts.get(name, 0) < following - 1:
                    _shifts[name] = following - (int(step) > 0)
                journal.add(name, None if step is None else int(step) + _shifts.get(name, 0), number)


def warn_if_alone(link: Link, who: str, believed: int, advice: str) -> None:
    rank = context.current
    if rank is not None and rank.rank == 0 and believed == 1 < rank.world_size:
        link.post(
            messages.Note(
                f"{who} believes that it is alone, so each of the {rank.world_size} ranks trains by itself. {advice}"
            )
        )
