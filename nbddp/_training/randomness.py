"""The state of Python's, NumPy's and torch's generators, in types that `torch.load(weights_only=True)` takes."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import xxhash

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._rank.distributed import seeding
from nbddp._training import ranks

_T = TypeVar("_T")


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


def _cpu_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()


def _set_cpu_state(saved: tuple[Any, ...]) -> None:
    random.setstate(saved[0])
    torch.set_rng_state(saved[1])
    if saved[2] is not None:
        sys.modules["numpy"].random.set_state(saved[2])


class OwnGenerators:
    """Within `with`, the CPU's global generators go on from one seed, whatever is drawn between two such blocks.

    Outside, they go on as if nothing had been drawn.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inner: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer, self._seeding = _cpu_state(), seeding.latest
        if self._inner is None:
            context.seed_the_cpu(self._seed)
        else:
            _set_cpu_state(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner, seeding.latest = _cpu_state(), self._seeding
        _set_cpu_state(self._outer)


def in_chunks(items: Iterable[_T], size: int, around: contextlib.AbstractContextManager[Any]) -> Iterator[list[_T]]:
    """Lists of `size` items, and a shorter last one. All of the iterable's code runs within `around`."""
    with around:
        rest = iter(items)
    while True:
        with around:
            chunk = list(itertools.islice(rest, size))
        if chunk:
            yield chunk
        if len(chunk) < size:
            return


def mix(*numbers: int) -> int:
    """Part of the format: a checkpoint's seed must give the same order in every release."""
    return xxhash.xxh3_64_intdigest(repr(numbers).encode()) >> 1
