"""The global generators of Python, NumPy and torch, as one value that can be compared and sent."""

from __future__ import annotations

import random
import sys

import torch

from nbddp._devices import accelerator
from nbddp._devices.random_states import Streams


def read(*, with_device: bool = True) -> Streams:
    of_numpy = None
    if (numpy := sys.modules.get("numpy")) is not None:
        name, keys, *rest = numpy.random.get_state()
        of_numpy = (name, keys.tolist(), *rest)
    of_device = accelerator.random_state(accelerator.current()) if with_device and accelerator.is_in_use() else {}
    by_kind = {kind: state.tolist() for kind, state in of_device.items()}
    return Streams(random.getstate(), of_numpy, torch.get_rng_state().tolist(), by_kind)


def write(streams: Streams) -> None:
    """A device that is not in use here is left alone, since asking for it would start its driver."""
    random.setstate(streams.python)
    torch.set_rng_state(_as_tensor(streams.torch))
    if streams.numpy is not None and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(streams.numpy)
    if streams.device and accelerator.is_in_use():
        states = {kind: _as_tensor(state) for kind, state in streams.device.items()}
        accelerator.set_random_state(accelerator.current(), states)


def _as_tensor(state: list[int]) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()
