"""The state of Python's, NumPy's and torch's generators, in types that `torch.load(weights_only=True)` takes."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._training import ranks


def snapshot() -> dict[str, Any]:
    """Quick enough to take for each batch."""
    found = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy" in sys.modules:
        found["numpy"] = sys.modules["numpy"].random.get_state()
    if accelerator.is_in_use():
        found.update(accelerator.random_state(ranks.device()))
    return found


def state(taken: dict[str, Any] | None = None) -> dict[str, Any]:
    """Of a snapshot, or of now."""
    found = dict(taken or snapshot())
    version, words, gauss = found["python"]
    found["python"] = (version, torch.tensor(words, device="cpu"), gauss)
    if "numpy" in found:
        name, keys, *rest = found["numpy"]
        found["numpy"] = (name, torch.tensor(keys.tolist(), device="cpu"), *rest)
    return found


def set_state(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(saved["torch"].clone())
    if "numpy" in saved and "numpy" in sys.modules:
        name, keys, *rest = saved["numpy"]
        sys.modules["numpy"].random.set_state((name, keys.tolist(), *rest))
    if accelerator.kind() in saved:
        accelerator.set_random_state(ranks.device(), saved)


@contextlib.contextmanager
def seeded(number: int) -> Iterator[None]:
    """The CPU's generators give the same on all ranks in here, and go on afterwards as if nothing had been drawn."""
    numpy = sys.modules.get("numpy")
    before = random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()
    context.seed_the_cpu(number)
    try:
        with torch.device("cpu"):
            yield
    finally:
        random.setstate(before[0])
        torch.set_rng_state(before[1])
        if numpy is not None:
            numpy.random.set_state(before[2])


def mix(*numbers: int) -> int:
    """Part of the format: a checkpoint's seed must give the same order in every release."""
    return xxhash.xxh3_64_intdigest(repr(numbers).encode()) >> 1
