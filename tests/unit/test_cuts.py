"""For random sizes and rank counts, the ranks' batches together are one process's, and `gather` puts them in order."""

import collections
import itertools
import random

import numpy as np
import pandas as pd
import pytest
import torch

from nbddp._training.data import cuts, row_order
from nbddp._training.data.feeds import Layout
from nbddp._transfer.joining import joined


def cases(count=1500):
    chance = random.Random(0)
    for _ in range(count):
        length = chance.randrange(60)
        yield chance.sample(range(length), length), chance.randint(1, 6), chance.randint(1, 7), chance.random() < 0.3


def of_all_ranks(cut, order, ranks, size, drop_last, **options):
    return [list(cut(order, cuts.Share(rank, ranks, size, drop_last), **options)) for rank in range(ranks)]


def real(cut):
    return cut.units[: len(cut.units) - cut.repeats]


def test_training_steps_are_one_processs_batches_and_equally_large_on_all_ranks():
    for order, ranks, size, drop_last in cases():
        whole = list(torch.utils.data.BatchSampler(order, ranks * size, drop_last))
        shares = of_all_ranks(cuts.interleaved, order, ranks, size, drop_last)
        for batch, *step in zip(whole, *shares, strict=True):
            assert sorted(batch) == sorted(unit for cut in step for unit in real(cut))
            assert len({len(cut.units) for cut in step}) == 1


def test_training_shares_are_a_distributed_samplers():
    for order, ranks, size, _ in cases(300):
        for rank, share in enumerate(of_all_ranks(cuts.interleaved, order, ranks, size, False)):
            sampler = torch.utils.data.DistributedSampler(order, ranks, rank, shuffle=False)
            assert [unit for cut in share for unit in cut.units] == [order[at] for at in sampler]


@pytest.mark.parametrize("layout", [Layout.BLOCKS, Layout.BY_STEP])
def test_an_evaluation_has_each_unit_once_and_equally_many_batches_where_that_can_be(layout):
    for order, ranks, size, drop_last in cases():
        cut, options = (cuts.in_blocks, {"evenly": True}) if layout is Layout.BLOCKS else (cuts.by_step, {})
        shares, share = (
            of_all_ranks(cut, order, ranks, size, drop_last, **options),
            cuts.Share(0, ranks, size, drop_last),
        )
        in_order = itertools.chain(*(shares if layout is Layout.BLOCKS else itertools.zip_longest(*shares)))
        assert [unit for cut in in_order if cut for unit in cut.units] == order[: share.kept(len(order))]
        assert all(0 < len(cut.units) <= size for cut in itertools.chain(*shares))
        steps = share.steps(len(order))
        assert len(shares[0]) == steps and (len(order) < steps * ranks or set(map(len, shares)) == {steps})


@pytest.mark.parametrize("layout", [Layout.INTERLEAVED, Layout.BY_STEP])
def test_gathered_rows_get_the_datas_order_and_lose_their_repeats(layout):
    for order, ranks, size, _ in cases(400):
        shares = of_all_ranks(
            cuts.interleaved if layout is Layout.INTERLEAVED else cuts.by_step, order, ranks, size, False
        )
        passes = [
            [
                row_order.Served(
                    layout,
                    (),
                    False,
                    True,
                    rows=[len(cut.units) for cut in share],
                    repeats={at: cut.repeats for at, cut in enumerate(share) if cut.repeats},
                )
            ]
            for share in shares
        ]
        parts = [[unit for cut in share for unit in cut.units] for share in shares]
        places = lambda lengths, holds_batches, passes=passes: row_order.places(passes, lengths, holds_batches)
        assert joined(parts, places) == order
        assert joined([[*part, "more"] for part in parts], places) == [
            each for part in parts for each in [*part, "more"]
        ]


@pytest.mark.parametrize(
    ("parts", "whole"),
    [
        ([{"a": [1]}, {"b": [2], "a": [3]}, {}], {"a": [1, 3], "b": [2]}),
        ([collections.defaultdict(list), {"a": {"x": [1]}}, {"a": {"y": [2]}}], {"a": {"x": [1], "y": [2]}}),
        ([["cat"], "dog", ("emu", "fox")], ["cat", "dog", "emu", "fox"]),
        (["cat", "dog"], ["cat", "dog"]),
        ([(("a", "b"), [1, 2]), [], (("c",), [3])], (["a", "b", "c"], [1, 2, 3])),
        ([[], []], []),
        ([{}, {}], {}),
    ],
)
def test_joining_keeps_every_key_and_every_string(parts, whole):
    assert joined(parts) == whole


def test_joining_tensors_arrays_and_tables():
    backwards = lambda lengths, _: list(range(sum(lengths)))[::-1]
    assert joined([torch.tensor([1, 2]), [], torch.tensor(3)], backwards).tolist() == [3, 2, 1]
    assert joined([np.array([1, 2]), np.array(3)], backwards).tolist() == [3, 2, 1]
    assert joined([pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]})], backwards).a.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([[1], {"a": 1}], "dict and list"),
        ([{"a": [1]}, {"a": None}], r"at \['a'\] are of NoneType and list"),
        ([([1], [2]), ([1],)], "1 and 2 items"),
        ([{"n": 1}, {"n": 2}], r"not a int at \['n'\]"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, words):
    with pytest.raises((TypeError, ValueError), match=words):
        joined(parts)
