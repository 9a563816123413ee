"""The `with` blocks of torch that a thread is inside, read in one process and entered in another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nbddp._compat import internals
from nbddp._devices import accelerator


class Modes(NamedTuple):
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # by the type of device
    caches_casts: bool = True
    inference: bool = False
    device: str | None = None  # the type of device in `with torch.device(...)`

    @classmethod
    def current(cls) -> Modes:
        """This touches no device."""
        kinds = filter(None, ["cpu", accelerator.kind()])
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds if _is_autocast(kind)]
        return cls(tuple(autocast), torch.is_autocast_cache_enabled(), torch.is_inference_mode_enabled(), _device())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A block that names a GPU stands for this rank's own device."""
        with contextlib.ExitStack() as blocks:
            for kind, dtype in self.autocast:
                blocks.enter_context(torch.autocast(kind, dtype, cache_enabled=self.caches_casts))
            if self.inference:
                blocks.enter_context(torch.inference_mode())
            if self.device is not None:
                named = torch.device(self.device)
                blocks.enter_context(accelerator.current() if accelerator.is_device(named) else named)
            yield


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _device() -> str | None:
    """That of the innermost block. The default device is a setting, which the job may change."""
    default = internals.find(torch, "_GLOBAL_DEVICE_CONTEXT.device_context")
    stack: list[TorchFunctionMode] = internals.find(torch.overrides, "_get_current_function_mode_stack", list)()
    blocks = [mode for mode in stack if type(mode).__name__ == "DeviceContext" and mode is not default]
    return str(vars(blocks[-1])["device"].type) if blocks else None
