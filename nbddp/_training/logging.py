"""`log`: one append per value, with no collective and no wait for the kernel or the GPU. And `log_image`."""

from __future__ import annotations

import operator
import os
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any, Never

import torch

from nbddp._devices import accelerator, graphs
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._training import ranks, standalone


def log(values: Mapping[str, Any] | None = None, /, *_: Never, step: int | None = None, **scalars: Any) -> None:
    """Record numbers or one-element tensors for `run.metrics`: `log(loss=loss)`, `log({"val/acc": acc})`.

    `step` defaults to a count per name. The kernel averages what the ranks logged at the same step, so
    ranks need not all call this. Outside a launch the values go to the folder that NBDDP_RUN_DIR names, if any.
    """
    if torch.compiler.is_compiling():  # it would trace the journal, and compile anew for each step
        return torch.compiler.disable(log)(values, *_, step=step, **scalars)  # type: ignore[no-any-return]
    if _ or not (values is None or isinstance(values, Mapping)):
        raise TypeError("log needs a name for each value, as in log(loss=loss) or log({'val/acc': acc}, step=10).")
    if values is not None:
        scalars = {**values, **scalars}
    if step is not None:
        step = _whole(step)
    readings = [(name, _read(name, value)) for name, value in scalars.items()]
    journal = standalone.journal() if context.current is None else context.current.journal
    if context.current is not None and context.current.pid != os.getpid():
        return
    for name, value in readings:
        if isinstance(value, float) or not accelerator.is_capturing(value.device):
            journal.add(name, step, value)
        else:
            _log_at_each_replay(journal, name, step, value)
    if context.current is None:
        standalone.checkpoint_store().after_log()


def _log_at_each_replay(journal: context.Journal, name: str, step: int | None, value: torch.Tensor) -> None:
    """A copy to the CPU that is captured would be repeated into the same place, which by then is another value's."""
    if graphs.capture is None:
        warnings.warn(
            f"{name} is not logged: outside a launch, call log after replay(), not in the graph.", stacklevel=3
        )
        return
    kept = value.detach().clone()  # the rest of the graph may change the value, or reuse its memory
    if step is not None:
        journal.next_step[name] = step
    graphs.capture.after_replay.append(lambda: journal.add(name, None, kept))


def log_image(name: str, image: Any, *, step: int | None = None) -> None:
    """Record an image for the display and `run.images`, as a PNG file in the run's folder. Only rank 0's counts.

    image: a tensor or an array (HW, CHW or HWC), a PIL image, or a matplotlib figure, which is then closed. A batch or
        a list becomes a grid. Floats from 0 to 1 and integers from 0 to 255 are taken as they are, and any other
        range is stretched to fit.
    step: by default a count per name.

    Outside a launch the image goes to the folder that NBDDP_RUN_DIR names, if any.
    """
    if type(name) is not str:
        raise TypeError(f"log_image takes a name first, as in log_image('samples', x), not a {type(name).__name__}.")
    if not name:
        raise ValueError("An image's name must not be empty.")
    step, rank = None if step is None else _whole(step), context.current
    if ranks.is_main() and (rank is None or rank.pid == os.getpid()):
        from nbddp._training import pictures  # few jobs need Pillow

        png = messages.Png(name, step, pictures.encode(name, image), time.time())
        # Sending waits while the supervisor is behind, so that images cannot pile up.
        standalone.checkpoint_store().add_image(png) if rank is None else rank.send(png)
    if (pyplot := sys.modules.get("matplotlib.pyplot")) is not None:
        for each in image if isinstance(image, (list, tuple)) else [image]:
            if isinstance(each, pyplot.Figure):
                pyplot.close(each)  # or pyplot would keep one for each step


def _whole(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be a whole number, not {step!r}.") from None
    if abs(number) >= 2**63:
        raise ValueError(f"step must fit in 64 bits, and {number} does not.")
    return number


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
