"""When a sweep ends early."""

import itertools

import pytest

from nbddp._supervisor.decisions.giving_up import EarlyStop, choose_probes


def grid(**columns):
    return [dict(zip(columns, map(str, row))) for row in itertools.product(*columns.values())]


def tried(trials, cause_of, *, is_study=False, has_results=False):
    """The indices of the trials that run, one at a time."""
    stop = EarlyStop(len(trials), None if is_study else choose_probes(trials), has_results=has_results)
    waiting, order = list(reversed(range(len(trials)))), []
    while waiting and not stop.is_hopeless:
        order.append(index := stop.take_next(waiting))
        stop.record(index, cause_of(trials[index]), trials[index])
    return order


@pytest.mark.parametrize("is_study", [False, True])
def test_no_single_bad_value_ends_a_sweep(is_study):
    for sizes in itertools.product([1, 2, 3, 5], repeat=3):
        trials = grid(a=range(sizes[0]), b=range(sizes[1]), c=range(sizes[2]))
        for name, size in zip("abc", sizes):
            for bad in map(str, range(size) if size > 1 else ()):
                order = tried(trials, lambda each, at=(name, bad): at in each.items() or None, is_study=is_study)
                assert sorted(order) == list(range(len(trials))), (sizes, name, bad)


@pytest.mark.parametrize("batches", [[4096, 2048, 1024, 64], [4096, 64, 8192]])
def test_several_values_that_are_too_large_do_not_either(batches):
    trials = grid(batch=batches, fold=range(3))
    assert len(tried(trials, lambda each: "memory" if int(each["batch"]) > 1000 else None)) == len(trials)


def test_a_fault_in_the_code_ends_it_after_five_trials():
    trials = grid(lr=range(10), fixed=["adam"], fold=range(100))
    order = tried(trials, lambda _: "NameError")
    assert order[:3] == [0, 1, 2] and len(order) == 5
    assert all(trials[at]["lr"] != "0" and trials[at]["fold"] != "0" for at in order[3:])
    assert tried(grid(lr=range(50)), lambda _: "NameError", is_study=True) == [0, 1, 2]


def test_unlike_failures_and_earlier_results_let_it_go_on():
    trials = grid(lr=range(20))
    assert len(tried(trials, lambda each: each["lr"] == "19" or "other")) == 20
    assert len(tried(trials, lambda _: "NameError", has_results=True)) == 20
