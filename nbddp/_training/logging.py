"""`log`: one append per value, with no collective and no wait for the kernel or the GPU."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from typing import Any, Never

import torch

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._training import standalone


def log(values: Mapping[str, Any] | None = None, /, *_: Never, step: int | None = None, **scalars: Any) -> None:
    """Record numbers or one-element tensors for `run.metrics`: `log(loss=loss)`, `log({"val/acc": acc})`.

    `step` defaults to a count per name. The kernel averages what the ranks logged at the same step, so
    ranks need not all call this. Outside a launch the values go to the folder that NBDDP_RUN_DIR names, if any.
    """
    if _ or not (values is None or isinstance(values, Mapping)):
        raise TypeError("log needs a name for each value, as in log(loss=loss) or log({'val/acc': acc}, step=10).")
    if values is not None:
        scalars = {**values, **scalars}
    if step is not None:
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"step must be a whole number, not {step!r}.") from None
        if abs(step) >= 2**63:
            raise ValueError(f"step must fit in 64 bits, and {step} does not.")
    readings = [(name, _read(name, value)) for name, value in scalars.items()]
    journal = standalone.journal() if context.current is None else context.current.journal
    if context.current is not None and context.current.pid != os.getpid():
        return
    for name, value in readings:
        journal.add(name, step, value)
    if context.current is None:
        standalone.checkpoint_store().after_log()


def _read(name: Any, value: Any) -> float | torch.Tensor:
    """A tensor on a device stays one."""
    if type(name) is not str:
        raise TypeError(f"A metric's name must be text, not {name!r}.")
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"log takes one number per name, but {name} has the shape {tuple(value.shape)}. Log its mean()."
            )
        if accelerator.is_device(value.device) and type(value) in (torch.Tensor, torch.nn.Parameter):
            return value
        value = value.item()
    elif getattr(value, "size", None) == 1 and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, (str, bytes)):
        try:
            return float(value)
        except (TypeError, ValueError):
            pass
    raise TypeError(f"log takes numbers and one-element tensors, but {name} is a {type(value).__name__}.")
