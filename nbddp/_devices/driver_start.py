"""Whether this process could start the accelerator's driver, and whether that would show."""

from __future__ import annotations

import ctypes

import torch

from nbddp._devices import accelerator


def can_be_seen() -> bool:
    """By `nvidia.driver_started`."""
    return accelerator.kind() == "cuda" and torch.version.hip is None


def is_impossible() -> bool:
    """As with a CPU build, or with a CUDA build on a machine that has no driver. Loading the library starts nothing."""
    if not can_be_seen():
        return accelerator.kind() is None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False
