"""Input without an end is refused before it has used up the memory."""

import itertools
import resource

import psutil
import pytest

from nbddp._kernel.experiments import grid, items


@pytest.mark.parametrize(
    "trials",
    [{"a": itertools.count()}, {"a": range(10**9)}, {"a": range(10**3), "b": range(10**3)}, itertools.repeat({"a": 1})],
)
def test_too_many_trials(trials):
    with pytest.raises(ValueError, match="over 100,000 trials"):
        grid.spelled_out(lambda a, b=0: 0, trials, None)


def test_n_trials_cuts_what_has_no_end():
    assert grid.spelled_out(lambda a: 0, {"a": itertools.count()}, 2) == [{"a": 0}, {"a": 1}]
    assert len(grid.spelled_out(lambda a: 0, itertools.repeat({"a": 1}), grid.MOST_TRIALS)) == grid.MOST_TRIALS


def test_too_many_items():
    assert len(items.indexable(itertools.repeat(0, 10_000_000))) == 10_000_000
    with pytest.raises(ValueError, match=r"not ended after 10,000,000 values.*islice"):
        items.indexable(itertools.repeat(0))
    assert items.count_calls(range(10**12), 10**9) == 1000
    with pytest.raises(ValueError, match="Give a batch_size"):
        items.count_calls(range(10**15), None)


def test_large_items_are_refused_by_their_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20), before[1]))
    try:
        with pytest.raises(ValueError, match="half of the free memory"):
            items.indexable(bytes([at % 255 + 1]) * 2**20 for at in itertools.count())
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
