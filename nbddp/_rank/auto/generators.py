"""The random generators that a dataset or a model holds for itself."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_MOST_ITEMS = 64  # of a container that is searched
_DEPTH = 4


class Own:
    def __init__(self, roots: Iterable[Any]) -> None:
        seen: set[int] = set()
        self._found = [each for root in roots for each in _search(root, _DEPTH, seen)]

    def read(self) -> list[Any]:
        """Their states, which can be compared and sent."""
        return list(map(_state_of, self._found))

    def write(self, states: list[Any]) -> None:
        for generator, state in zip(self._found, states, strict=True):
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, torch.Generator):
                generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state


def _search(obj: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(obj) in seen or isinstance(obj, (torch.Tensor, type, type(sys), random.SystemRandom)):
        return
    seen.add(id(obj))
    of_numpy = sys.modules.get("numpy.random")
    if isinstance(
        obj, (random.Random, torch.Generator, *((of_numpy.Generator, of_numpy.RandomState) if of_numpy else ()))
    ):
        yield obj
        return
    held = obj if isinstance(obj, (dict, list, tuple)) else getattr(obj, "__dict__", ())
    if depth and len(held) <= _MOST_ITEMS:
        for item in list(held.values() if isinstance(held, dict) else held):
            yield from _search(item, depth - 1, seen)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return _plain(
        generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    )


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(each) for key, each in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
