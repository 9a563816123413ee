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


def _same_whole(facts: list[tuple[int | None, int | None]]) -> bool:
    """By the datasets where they can be compared, and else by the first batches."""
    known = [digests for digests in zip(*facts, strict=True) if None not in digests]
    return bool(known) and len(set(known[0])) == 1


def _shards_differ(parts: list[dict[str, int]]) -> bool:
    return any(other.get(path, digest) != digest for other in parts[1:] for path, digest in parts[0].items())


_MISTAKES: dict[str, tuple[Callable[[list[Any]], bool], str]] = {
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
        if evidence.kind in self._said or not is_mistake(facts):
            return None
        self._said.add(evidence.kind)
        return warning.format(evidence.subject)
