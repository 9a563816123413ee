"""Compares what the ranks saw, and names the mistakes that would raise no error by themselves."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from nbddp._protocol.messages import Evidence
from nbddp._run import places
from nbddp._supervisor.decisions import drift
from nbddp._supervisor.decisions.drift import Finding


def _same_whole(evidence: Evidence, facts: list[tuple[int | None, int | None]]) -> Finding | None:
    """By the datasets where they can be compared, and else by the first batches."""
    known = [digests for digests in zip(*facts, strict=True) if None not in digests]
    if not known or len(set(known[0])) > 1:
        return None
    return Finding(
        f"Every rank trains on the same whole dataset ({evidence.subject}{places.at(evidence.key[0])}), so more ranks "
        "only repeat the work.\nShard it with nbddp.loader(dataset, batch_size), which takes a DataLoader too, or with "
        f"a DistributedSampler. {drift.OPTION}"
    )


def _same_whole_sharded(evidence: Evidence, facts: list[tuple[int | None, int | None]]) -> Finding | None:
    """In one order, this gives one process's numbers, and the ranks still share the model's memory."""
    found, first_batches = _same_whole(evidence, facts), {batch for _, batch in facts}
    if found is None or None in first_batches or len(first_batches) > 1:
        return found
    return Finding(
        f"All ranks give the sharded model the same batches ({evidence.subject}{places.at(evidence.key[0])}), so it "
        "trains no faster than on one. nbddp.loader(dataset, batch_size) gives each rank its share.",
        is_error=False,
    )


def _shards_differ(evidence: Evidence, parts: list[dict[str, int]]) -> Finding | None:
    if all(other.get(path, digest) == digest for other in parts[1:] for path, digest in parts[0].items()):
        return None
    return Finding(
        f"The ranks shard datasets that differ ({evidence.subject}{places.at(evidence.key[0])}), so samples are lost, "
        "and one rank trains on another's validation samples.\nA split or a shuffle with no seed does that, such as "
        "train_test_split without random_state. Give it the same seed on all ranks, or make the dataset in the "
        "notebook. If each rank's dataset is its share already, use nbddp.loader(dataset, ..., already_split=True)."
    )


def _orders_differ(_: Evidence, facts: list[tuple[int, tuple[str, int] | None]]) -> Finding | None:
    if len({digest for digest, _ in facts}) == 1:
        return None
    return Finding(
        f"The ranks drew different orders from one loader{places.at(facts[0][1])}, so samples are lost and repeated.\n"
        "All ranks must make the same passes over it, apart from those under torch.no_grad(). A sampler or a stream "
        "with a generator or an epoch of its own must have the same on all ranks, also after a look at one batch. If "
        "each rank is to use what it draws, pass already_split=True to nbddp.loader."
    )


def _same_inputs(_: Evidence, facts: list[tuple[list[int | None], tuple[str, int] | None]]) -> Finding | None:
    digests, line = facts[0]
    if None in digests or any(each != digests for each, _ in facts):
        return None
    return Finding(
        f"All ranks give the model the same inputs{places.at(line)}, so they gain nothing over one. Give each its "
        "share, as nbddp.loader does, or a seed of its own.",
        is_error=False,
    )


_JUDGES: dict[str, Callable[[Evidence, list[Any]], Finding | None]] = {
    "replicas": lambda _, facts: drift.judge(facts),
    "whole": _same_whole,
    "whole, sharded": _same_whole_sharded,
    "shards": _shards_differ,
    "order": _orders_differ,
    "inputs": _same_inputs,
}


class Mistakes:
    def __init__(self, size: int) -> None:
        self._size = size
        # A key can come again, as in a second fit, and one rank's reports can be far ahead of another's.
        self._waiting: dict[tuple[str, Any], list[deque[Any]]] = {}
        self._said: set[tuple[str, bool]] = set()

    def hear(self, rank: int, evidence: Evidence) -> Finding | None:
        """A finding, the first time that all ranks' evidence shows one of its kind."""
        queues = self._waiting.setdefault((evidence.kind, evidence.key), [deque() for _ in range(self._size)])
        queues[rank].append(evidence.facts)
        if not all(queues):
            return None
        facts = [queue.popleft() for queue in queues]
        if not any(queues):
            del self._waiting[evidence.kind, evidence.key]
        found = _JUDGES[evidence.kind](evidence, facts)
        if found is None or (evidence.kind, found.is_error) in self._said:
            return None
        self._said.add((evidence.kind, found.is_error))
        return found
