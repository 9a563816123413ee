"""CUDA graphs and their like. Python code runs once, at the capture, so what it does for each step is kept here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

_CLASS_NAMES = ("CUDAGraph", "XPUGraph", "Graph")


@dataclass
class Capture:
    """What nbddp saw while a graph was captured."""

    optimizer: Callable[[], torch.optim.Optimizer | None] | None = None  # a weak reference to the first that stepped
    after_replay: list[Callable[[], object]] = field(default_factory=list)


capture: Capture | None = None  # the one under way; only ranks follow them


def classes(device: torch.device) -> list[Any]:
    """Those of this torch that capture and replay work on the device."""
    modules = torch.get_device_module(device.type), torch.accelerator
    return [getattr(module, name) for module in modules for name in _CLASS_NAMES if hasattr(module, name)]
