"""Numbers on their way from a device to the CPU, which nobody waits for.

Each is copied into a slot of pinned memory that holds a marker until then. So any thread can see that it has arrived
with no call to the driver, which would break a graph that the job is capturing.
"""

from __future__ import annotations

import ctypes
import math

import torch

from nbddp._devices import accelerator, copies

SLOTS = 4096  # no more than this may be on their way
_MARKER = bytes.fromhex("5a5ac17f5a5af97f")  # a NaN that no arithmetic gives, as a float32 and as a float64


class Scalar:
    def __init__(self, value: torch.Tensor, slot: torch.Tensor) -> None:
        self._device, self._slot = value.device, slot
        self._bytes = (ctypes.c_char * slot.element_size()).from_address(slot.data_ptr())
        self._bytes.raw = _MARKER[: len(self._bytes)]
        slot.copy_(value.detach().reshape(()).to(slot.dtype), non_blocking=accelerator.traits().pins_memory)

    @property
    def has_arrived(self) -> bool:
        return not _MARKER.startswith(self._bytes.raw)

    def wait(self) -> None:
        for wait in (accelerator.wait_for_stream, accelerator.wait_for_all_streams):
            if not self.has_arrived:
                wait(self._device)

    def __float__(self) -> float:
        number = ctypes.c_double if len(self._bytes) == 8 else ctypes.c_float
        return number.from_buffer(self._bytes).value if self.has_arrived else math.nan


class Slots:
    """They are used in turn."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._used = 0

    def fetch(self, value: torch.Tensor) -> Scalar:
        if self._memory is None:
            self._memory = copies.pinned(SLOTS, accelerator.traits().widest_float, value.device)
        self._used += 1
        return Scalar(value, self._memory[self._used % SLOTS])
