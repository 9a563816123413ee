"""However ranks are timed, a map's dealer gives out each item once."""

import pickle
import random

import pytest

from nbddp._run.status import Status
from nbddp._supervisor.handing_out import Dealer


@pytest.mark.parametrize("seed", range(20))
def test_each_item_is_done_once(seed):
    draw = random.Random(seed)
    count, ranks = draw.choice([0, 1, 7, 5000]), draw.randint(1, 5)
    dealer, done = Dealer(Status(ranks), count, ranks, "it"), []
    reports = dict.fromkeys(range(ranks))
    while reports:
        rank = draw.choice(list(reports))
        stretch = dealer.answer(rank, ("next", reports.pop(rank)))
        if stretch == (0, 0):
            reports[rank] = None
        elif stretch is not None:
            own = list(range(*stretch))[: draw.choice([None, None, 1, 3])]  # it may hand the rest back
            done += own
            reports[rank] = own[0], len(own), pickle.dumps(own), draw.choice([0, 1e-4, 0.3])
            if draw.random() < 0.1:  # as a rank does that is about to end
                dealer.answer(rank, ("done", (own[0], 1, pickle.dumps(own[:1]), 0)))
    assert sorted(done) == list(range(count))
    assert list(dealer.results().items()) == [(at, at) for at in range(count)]


def test_a_rank_stays_for_what_another_may_hand_back():
    dealer, report = Dealer(Status(2), 100, 2, "it"), None
    for _ in range(3):  # quick items, after which rank 0 holds many
        start, end = dealer.answer(0, ("next", report))
        report = start, end - start, b"", 0
    report = None
    while (stretch := dealer.answer(1, ("next", report))) != (0, 0):
        report = stretch[0], stretch[1] - stretch[0], b"", 0
    assert dealer.answer(0, ("next", (start, 1, b"", 0.3))) == (start + 1, start + 2)
    assert dealer.answer(1, ("next", None)) == (start + 2, start + 3)
