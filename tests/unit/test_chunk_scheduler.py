"""However ranks are timed, a map's scheduler gives out each item once."""

import pickle
import random

import pytest

from nbddp._protocol.chunks import ChunkResult
from nbddp._run.status import Status
from nbddp._supervisor.chunk_scheduler import ChunkScheduler


@pytest.mark.parametrize("seed", range(20))
def test_each_item_is_done_once(seed):
    draw = random.Random(seed)
    count, ranks = draw.choice([0, 1, 7, 5000]), draw.randint(1, 5)
    scheduler, done = ChunkScheduler(Status(ranks), count, ranks, "it"), []
    reports = dict.fromkeys(range(ranks))
    while reports:
        rank = draw.choice(list(reports))
        chunk = scheduler.answer(rank, ("next", reports.pop(rank)))
        if chunk == (0, 0):
            reports[rank] = None
        elif chunk is not None:
            own = list(range(*chunk))[: draw.choice([None, None, 1, 3])]  # it may hand the rest back
            done += own
            reports[rank] = ChunkResult(own[0], len(own), pickle.dumps(own), draw.choice([0, 1e-4, 0.3]))
            if draw.random() < 0.1:  # as a rank does that is about to end
                scheduler.answer(rank, ("done", ChunkResult(own[0], 1, pickle.dumps(own[:1]), 0)))
    assert sorted(done) == list(range(count))
    assert [each for chunk in scheduler.take_results() for each in pickle.loads(chunk.payload)] == list(range(count))


def test_a_rank_stays_for_what_another_may_hand_back():
    scheduler, report = ChunkScheduler(Status(2), 100, 2, "it"), None
    for _ in range(3):  # quick items, after which rank 0 holds many
        start, end = scheduler.answer(0, ("next", report))
        report = ChunkResult(start, end - start, b"", 0)
    report = None
    while (chunk := scheduler.answer(1, ("next", report))) != (0, 0):
        report = ChunkResult(chunk[0], chunk[1] - chunk[0], b"", 0)
    assert scheduler.answer(0, ("next", ChunkResult(start, 1, b"", 0.3))) == (start + 1, start + 2)
    assert scheduler.answer(1, ("next", None)) == (start + 2, start + 3)
