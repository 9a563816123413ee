"""`log`: one append per value, with no collective and no wait for the kernel or the GPU."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Mapping
from typing import Any

import torch

from nbddp._rank import context


def log(values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **scalars: Any) -> None:
    """Record numbers or one-element tensors for `run.metrics`: `log(loss=loss)`, `log({"val/acc": acc})`.

    `step` defaults to a count per name. The kernel averages what the ranks logged at the same step, so
    ranks need not all call this. Outside a launch the values are checked and not kept.
    """
    if values is not None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"log needs a name for each value, as in log(loss=loss), not a bare {type(values).__name__}."
            )
        scalars = {**values, **scalars}
    if step is not None:
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"step must be a whole number, not {step!r}.") from None
        if abs(step) >= 2**63:
            raise ValueError(f"step must fit in 64 bits, and {step} does not.")
    readings = [(name, *_read(name, value)) for name, value in scalars.items()]
    rank = context.current
    if rank is None or rank.pid != os.getpid():
        return
    now = time.time()
    for name, value, copied in readings:
        at = rank.next_step.get(name, 0) if step is None else step
        rank.next_step[name] = at + 1
        if copied is None:
            rank.logged.append((name, at, value, now))
        else:
            rank.in_flight.append((name, at, value, now, copied))
    if rank.in_flight:
        rank.land(wait=False)


def _read(name: Any, value: Any) -> tuple[Any, Any]:
    """The value and, if it is still on its way from the GPU, the event that marks its arrival."""
    if type(name) is not str:
        raise TypeError(f"A metric's name must be text, not {name!r}.")
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"log takes one number per name, but {name} has the shape {tuple(value.shape)}. Log its mean()."
            )
        if value.is_cuda:
            on_host = value.detach().to("cpu", non_blocking=True)
            copied = torch.cuda.Event()
            copied.record(torch.cuda.current_stream(value.device))
            return on_host, copied
        value = value.item()
    elif getattr(value, "size", None) == 1 and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, (str, bytes)):
        try:
            return float(value), None
        except (TypeError, ValueError):
            pass
    raise TypeError(f"log takes numbers and one-element tensors, but {name} is a {type(value).__name__}.")
