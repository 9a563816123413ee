"""However ranks are timed, a map's dealer gives out each item once."""

import pickle
import random

import pytest

from nbddp._kernel.experiments.handing_out import Dealer
from nbddp._run.status import Status


@pytest.mark.parametrize("seed", range(20))
def test_each_item_is_done_once(seed):
    draw = random.Random(seed)
    count, ranks = draw.choice([0, 1, 7, 5000]), draw.randint(1, 5)
    dealer, done = Dealer(Status(ranks), count, ranks, "it"), []
    reports = dict.fromkeys(range(ranks))
    while reports:
        rank = draw.choice(list(reports))
        if (stretch := dealer.answer(rank, ("next", reports.pop(rank)))) is not None:
            own = list(range(*stretch))[: draw.choice([None, None, 1, 3])]  # it may hand the rest back
            done += own
            reports[rank] = own[0], len(own), pickle.dumps(own), draw.choice([0, 1e-4, 0.3])
            if draw.random() < 0.1:  # as a rank does that is about to end
                dealer.answer(rank, ("done", (own[0], 1, pickle.dumps(own[:1]), 0)))
    assert sorted(done) == list(range(count))
    assert list(dealer.results().items()) == [(at, at) for at in range(count)]
