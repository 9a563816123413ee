"""All ranks exchange an object, through the store and not by a collective.

If only some ranks came to a collective, it would pair with whatever the others do next, and fail in a way that says
nothing. Here they just wait, and say so in their heartbeats.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbddp._compat import internals
from nbddp._devices import object_collectives
from nbddp._rank import context
from nbddp._security import signing
from nbddp._training import ranks

_TIMEOUT = 1800.0  # seconds, under torchrun, where nobody watches

_barriers: Counter[int] = Counter()  # by job, since a cell's error leaves the ranks with different counts


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do, so that it alone downloads or fills a cache. It may take any time."""

    @context.waiting("nbddp.main_first")
    def meet() -> None:
        _arrive("main_first", None, math.inf)
        exchange(None)

    takes_turns = context.current is None or not context.current.is_mirrored  # there, files are written once anyway
    if takes_turns and not ranks.is_main():
        meet()
    yield
    if takes_turns and ranks.is_main():
        meet()


def begin(what: str, obj: Any = None) -> list[Any]:
    """The first barrier of `save` or `restore`. Another must follow, so that no rank leaves while one is still here."""
    return _arrive(what, obj, _TIMEOUT)


def _arrive(what: str, obj: Any, timeout: float) -> list[Any]:
    with context.waiting(for_all=True):
        everyones = exchange((what, obj), timeout)
    if len({each[0] for each in everyones}) > 1:
        calls = ", ".join(f"rank {rank} {each[0]}" for rank, each in enumerate(everyones))
        raise RuntimeError(f"All ranks must make the same call, but they did not: {calls}.")
    return [each[1] for each in everyones]


def exchange(obj: Any, timeout: float = _TIMEOUT) -> list[Any]:
    is_alone = context.current is not None and context.current.is_alone
    if not ranks.join_group() or ranks.world_size() == 1 or is_alone:
        return [obj]
    if (get_store := internals.find(dist, "distributed_c10d._get_default_store")) is None:
        return object_collectives.gather(obj)
    store, job = get_store(), 0 if context.current is None else context.current.job
    number = _barriers[job] = _barriers[job] + 1
    keys = [f"nbddp/barrier/{job}/{number}/{rank}" for rank in range(ranks.world_size())]
    store.set(keys[ranks.rank()], bytes(signing.dumps(obj)))
    since = time.monotonic()
    while not store.check(keys):  # the store's own wait cannot be interrupted
        waited = time.monotonic() - since
        if waited > timeout and context.current is None:
            raise TimeoutError("Some ranks did not come to nbddp.save or nbddp.restore. Call it on all of them.")
        time.sleep(min(0.02, 0.0002 + waited / 10))
    store.delete_key(f"nbddp/barrier/{job}/{number - 1}/{ranks.rank()}")  # all have read it, as all are here
    return [signing.loads(store.get(key), f"rank {rank}") for rank, key in enumerate(keys)]
