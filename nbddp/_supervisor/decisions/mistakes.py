"""Compares what the ranks saw in their first steps, and names the mistakes that raise no error."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from nbddp._protocol.messages import Evidence


def _drifted(samples: list[list[float]]) -> bool:
    # Not bit for bit: GPUs of different kinds may round an optimizer's sums differently.
    return any(
        not math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-7) and math.isfinite(ours - theirs)
        for other in samples[1:]
        for ours, theirs in zip(samples[0], other, strict=False)
    )


def _came_apart(facts: list[tuple[list[str], bool, list[list[float]], list[list[float]]]]) -> str:
    """Their names. Those that began apart differ on purpose, unless they train beside DDP's or on sharded data."""
    names, is_one_model, *_ = facts[0]
    began_apart = any(_drifted(list(samples)) for samples in zip(*(each[2] for each in facts), strict=True))
    if began_apart and not is_one_model:
        return ""
    now = zip(names, *(each[3] for each in facts), strict=True)
    apart = [name for name, *samples in now if _drifted(samples)]
    return ", ".join(apart[:3]) + (" and more" if apart[3:] else "")


def _same_whole(facts: list[tuple[int | None, int | None]]) -> bool:
    """By the datasets where they can be compared, and else by the first batches."""
    known = [digests for digests in zip(*facts, strict=True) if None not in digests]
    return bool(known) and len(set(known[0])) == 1


def _shards_differ(parts: list[dict[str, int]]) -> bool:
    return any(other.get(path, digest) != digest for other in parts[1:] for path, digest in parts[0].items())


_MISTAKES: dict[str, tuple[Callable[[list[Any]], bool | str], str]] = {
    "apart": (
        _came_apart,
        "THE RANKS ARE TRAINING APART: {} took other values on each rank, and the notebook gets only rank 0's. Most "
        "likely no DDP wrapper covers them: make them part of the model, wrap that with net = nbddp.prepare(model), "
        "and call net. If they differ on purpose, set NBDDP_DRIFT_CHECK=0 in the environment.",
    ),
    "drift": (
        _drifted,
        "The ranks' weights of {} are drifting apart, although it was wrapped in DDP. Call the wrapper and not the "
        "bare model, as in net = nbddp.prepare(model); net(x), and wrap it again after unfreezing layers.",
    ),
    "whole": (
        _same_whole,
        "Every rank trains on the same whole dataset ({}), so more ranks only repeat the work. Shard it with "
        "nbddp.loader(dataset, batch_size) or a DistributedSampler.",
    ),
    "shards": (
        _shards_differ,
        "The ranks shard datasets that differ ({}), as after a random_split on each rank, where one rank trains on "
        "another's validation samples. Make the dataset in the notebook, or with a generator of the same seed.",
    ),
}


class Mistakes:
    def __init__(self, size: int) -> None:
        self._size = size
        # A key can come again, as in a second fit, and one rank's reports can be far ahead of another's.
        self._waiting: dict[tuple[str, Any], list[deque[Any]]] = {}
        self._said: set[str] = set()

    def hear(self, rank: int, evidence: Evidence) -> str | None:
        """A warning, the first time that all ranks' evidence shows a mistake of its kind."""
        queues = self._waiting.setdefault((evidence.kind, evidence.key), [deque() for _ in range(self._size)])
        queues[rank].append(evidence.facts)
        if not all(queues):
            return None
        facts = [queue.popleft() for queue in queues]
        if not any(queues):
            del self._waiting[evidence.kind, evidence.key]
        is_mistake, warning = _MISTAKES[evidence.kind]
        if evidence.kind in self._said or not (found := is_mistake(facts)):
            return None
        self._said.add(evidence.kind)
        return warning.format(found if isinstance(found, str) else evidence.subject)
