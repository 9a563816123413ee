"""Asks whether all ranks have come to the same place, and with what.

A collective cannot ask that: if only rank 0 looks at a batch, it would pair with whatever the others do next. The
supervisor can, since it sees that a rank has finished, or has gone on into a collective. Under torchrun there is only
the store, and a time limit. Keys and facts must be fit for JSON.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nbddp._compat import internals
from nbddp._rank import context

PATIENCE = 60.0  # seconds, under torchrun

Key = tuple[Any, ...]  # it begins with the name under which a rank is shown to wait

# Set in a rank. It gets the key, the facts, and whether only rank 0's are wanted.
ask_supervisor: Callable[[Key, Any, bool], Any] | None = None
_answered: Counter[Key] = Counter()


def team_size() -> int:
    """The number of ranks that share their data and their gradients."""
    if context.current is not None:
        return 1 if context.current.has_all_the_data else context.current.world_size
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def of_all(key: Key, facts: Any = None) -> list[Any] | None:
    """Every rank's facts, by rank. None if some rank is not coming."""
    return _call(key, facts, main_only=False)


def of_main(key: Key, facts: Any) -> Any:
    """Rank 0's facts, or None if it is not coming. Rank 0 does not wait, so each key must be used only once."""
    found = _call(key, facts, main_only=True)
    return None if found is None else found[0]


def _call(key: Key, facts: Any, *, main_only: bool) -> list[Any] | None:
    if team_size() == 1:
        return [facts]
    if ask_supervisor is None or context.current is None:
        return _through_the_store(key, facts, 1 if main_only else team_size())
    with context.waiting(key[0]):
        answer: list[Any] | None = ask_supervisor(key, facts, main_only)
    return answer


def _through_the_store(key: Key, facts: Any, wanted: int) -> list[Any] | None:
    if (get_store := internals.find(dist, "distributed_c10d._get_default_store")) is None:
        return None
    store, prefix = get_store(), f"nbddp/roll-call/{json.dumps(key)}/{_answered[key]}/"
    store.set(f"{prefix}{dist.get_rank()}", json.dumps(facts))
    names, since = [f"{prefix}{rank}" for rank in range(wanted)], time.monotonic()
    while not store.check(names):
        if (waited := time.monotonic() - since) > PATIENCE:
            return None
        time.sleep(min(0.02, 0.0002 + waited / 10))
    _answered[key] += 1
    return [json.loads(store.get(name)) for name in names]
