"""A stop is agreed if it can be, forced if it must be, and never waits for ever."""

import random
import types

import pytest
from scripted_ranks import USER, Play, play

from nbddp._protocol import messages
from nbddp._supervisor import interrupts, supervisor

both_kinds = pytest.mark.parametrize("kind", ["launch", "cell"])


@both_kinds
def test_all_ranks_stop_after_the_same_step_whatever_their_pace(kind):
    for seed in range(100):
        chance = random.Random(seed)
        size = chance.randint(1, 6)
        script = [(0, rank, "steps_every", chance.uniform(0.08, 0.12)) for rank in range(size)]
        script += [(0, rank, "lags", chance.uniform(0, 0.3)) for rank in range(size)]
        job = play(kind, [*script, (chance.uniform(0.1, 2), USER, 1)], size=size)
        (count,) = {rank.count for rank in job.ranks}
        said = job.status.outcome if kind == "launch" else job.ending.stopping.report()
        assert said.startswith(f"Stopped between two iterations, after {count} optimizer step"), seed
        assert not any(job.ranks.told(messages.Interrupt)), seed


def test_a_long_step_is_interrupted_after_five_seconds_and_the_place_is_named():
    job = play("launch", [(1, 1, "computes", 9), (2, USER, 1)])
    assert "within 5 s, so rank 1 was interrupted on the spot" in job.status.outcome and "line 9" in job.status.outcome
    assert 7 <= job.seconds < 7.3 and job.status.state == "stopped" and len(job.outcome.returned) == 2
    assert job.ranks.told(messages.Interrupt)[1] == [messages.Interrupt(unblock=False)]


def test_a_collective_is_broken_only_after_a_plain_interrupt_did_nothing():
    job = play("launch", [(1, 0, "computes", 3), (1, 1, "waits_in", "barrier", 9), (2, USER, 1)])
    assert [order.unblock for order in job.ranks.told(messages.Interrupt)[1]] == [False, True]
    assert "they were interrupted" in job.status.outcome and len(job.outcome.returned) == 2


def test_a_rank_that_nothing_stops_is_killed_and_rank_0s_results_are_kept():
    script = [(1, 1, "computes", 9), (1, 1, "ignores_interrupts"), (2, USER, 1)]
    job = play("launch", script)
    assert job.status.outcome == "Could not stop rank 1, so all were killed." and 12 <= job.seconds < 12.5
    assert job.outcome.with_weights.rank == 0
    slow = play("launch", [*script, (0, 0, "packs_for", 60)])
    assert list(slow.outcome.returned) == [0] and slow.seconds > 60
    assert play("cell", script).ending.how == "stuck"


def test_a_stop_before_the_function_has_begun():
    job = play("launch", [(0, 0, "is_starting"), (0, 1, "is_starting"), (1, USER, 1)])
    assert job.status.outcome.startswith("Stopped before the function") and job.seconds < 1.3
    earlier = Play()
    earlier.interrupts.add()
    assert earlier.launch().status.outcome == job.status.outcome and not earlier.attempts


def test_a_stop_that_comes_as_the_job_ends_loses_nothing():
    job = play("launch", [(0, 0, "packs_for", 20), (2, USER, 1)], steps=5)
    assert (job.status.state, job.status.outcome) == ("finished", "The job had just finished.")
    assert len(job.outcome.returned) == 2


def test_on_gpus_a_step_with_unaveraged_gradients_is_never_kept():
    blocked = [(1, rank, "waits_in", "all_reduce", 5) for rank in range(2)] + [(2, USER, 1)]
    job = play("launch", [*blocked, (1, 0, "steps_unaveraged")], gpus=(0, 1))
    assert job.outcome.with_weights.message.value == "repaired from rank 1"
    for rank in job.ranks:
        assert rank.orders.index(messages.CheckLastStep()) < rank.orders.index(messages.Interrupt(unblock=True))
    job = play("launch", [*blocked, (1, 0, "steps_unaveraged"), (1, 1, "steps_unaveraged")], gpus=(0, 1))
    assert "never averaged" in job.status.outcome and not job.outcome.returned and job.outcome.with_weights is None


@pytest.mark.parametrize("trouble", [("lags", 3.5), ("freezes",)], ids=["late", "never"])
def test_a_rank_that_does_not_answer_before_the_abort_is_unsound(trouble):
    blocked = [(1, rank, "waits_in", "all_reduce", 5) for rank in range(2)] + [(2, USER, 1)]
    job = play("launch", [*blocked, (6, 0, *trouble)], gpus=(0, 1))
    assert [view.is_unaveraged for view in job.status.ranks] == [True, False]
    source = job.outcome.with_weights
    assert source.rank == 1 or source.message.value == "repaired from rank 1"


SHARDED = [(0, rank, "holds_shards") for rank in range(2)]
APART = [(1, 0, "computes", 3), (1, 1, "waits_in", "all_gather", 9), (2, USER, 1)]


@pytest.mark.parametrize(("script", "regroup"), [([(2, USER, 1)], False), (APART, True)], ids=["agreed", "forced"])
def test_shards_are_joined_on_a_group_that_has_nothing_pending(script, regroup):
    job = play("launch", [*SHARDED, *script])
    assert job.ranks.told(messages.JoinShards) == [[messages.JoinShards(regroup)]] * 2
    assert job.status.state == "stopped" and job.outcome.returned[0].message.value == "joined"


@pytest.mark.parametrize(
    ("trouble", "words", "has_weights"),
    [
        ((1, 1, "steps_unaveraged"), "rank 1 may have made a step", True),
        ((0.5, 0, "computes", 3), "to 9 optimizer steps", True),
        ((1, 1, "ignores_interrupts"), "Could not stop rank 1", False),
        ((7.2, 0, "freezes"), "did not answer", False),
    ],
)
def test_shards_that_are_not_one_model_leave_the_notebook_alone(trouble, words, has_weights):
    job = play("launch", [*SHARDED, *APART, trouble], gpus=None if "freezes" in trouble else (0, 1))
    assert job.status.state == "stopped" and words in job.status.outcome and "as they were" in job.status.outcome
    assert not job.outcome.returned and (job.outcome.with_weights is not None) == has_weights


@both_kinds
def test_a_stop_ends_although_a_rank_freezes_over_its_results(kind):
    job = play(kind, [(0, 0, "packs_for", 5), (2, USER, 1), (3, 0, "freezes")])
    said = job.status.outcome if kind == "launch" else job.ending.detail
    assert said.startswith("Nothing came from rank 0 for 120 s") and 120 < job.seconds < 130


def test_after_an_error_a_cell_frees_the_other_ranks_and_keeps_them():
    job = play("cell", [(1, 0, "raises", "typo"), (1, 1, "waits_in", "all_reduce", 5)])
    assert (job.ending.how, job.ending.stopping.unblocked, job.ranks.alive) == ("answered", True, {0, 1})
    assert job.seconds < 2 and not any(job.ranks.told(messages.Hold))
    same = play("cell", [(1, 0, "raises", "typo"), (1.2, 1, "raises", "typo")])
    assert not any(same.ranks.told(messages.Interrupt))
    assert play("cell", [(1, 0, "raises", "device-side assert", False, True)]).ending.how == "failed"


def test_a_double_click_is_one_interrupt(monkeypatch):
    clock, counter, counts = types.SimpleNamespace(), interrupts.Interrupts(), []
    monkeypatch.setattr(interrupts, "time", clock)
    for now in (10, 10.5, 10.9, 11.1):
        clock.monotonic = lambda now=now: now
        counter.add()
        counts.append(counter.count)
    assert counts == [1, 1, 1, 2]


def test_a_rank_that_does_not_exit_is_killed_with_a_note():
    job = play("launch", [(0, 1, "never_exits")], steps=3)
    assert job.status.state == "finished" and "kept a rank alive for 10 s" in job.screen.notes[0]


def troubles(chance, size):
    """Up to four things that go wrong, on any ranks, in the first two seconds."""
    kinds = [
        *(("freezes",), ("dies",), ("finishes",), ("raises", "oops"), ("loses_its_peer",), ("never_exits",)),
        *(("computes", 2), ("waits_in", "barrier", 3), ("ignores_interrupts",), ("steps_unaveraged",)),
        *(("lags", 0.4), ("packs_for", 1.5)),
    ]
    return [(chance.uniform(0, 2), chance.randrange(size), *chance.choice(kinds)) for _ in range(chance.randint(0, 4))]


@both_kinds
def test_whatever_the_ranks_do_the_loop_keeps_turning_and_a_second_interrupt_ends_it(kind):
    for seed in range(200):
        chance = random.Random(seed)
        size, first = chance.randint(1, 4), chance.uniform(0, 3)
        second = first + chance.uniform(1, 14)
        script = [*troubles(chance, size), (first, USER, 1), (second, USER, 2)]
        job = play(kind, script, size=size, gpus=chance.choice([None, tuple(range(size))]))
        times = [0, *job.screen.refreshed]
        assert max(later - earlier for earlier, later in zip(times, times[1:])) < supervisor.TICK + 1e-6, seed
        assert job.seconds < second + 2 * supervisor.TICK, (seed, script)
        assert job.ranks.longest_poll <= supervisor.TICK, seed
        if kind == "launch":
            assert job.status.state != "running" and (job.status.state == "failed") == (job.failure is not None), seed
            source = job.outcome.with_weights
            is_repaired = any(job.ranks.told(messages.Repair))
            assert source is None or is_repaired or not job.status.ranks[source.rank].is_unaveraged, (seed, script)
            assert not (job.outcome.returned and "as they were" in job.status.outcome), (seed, script)


@both_kinds
def test_one_interrupt_is_soon_enough_unless_a_rank_freezes_over_its_results(kind):
    for seed in range(200):
        chance = random.Random(seed)
        size = chance.randint(1, 4)
        script = [each for each in troubles(chance, size) if each[2:] != ("freezes",)]
        if chance.random() < 0.3:
            script.append((0.01, chance.randrange(size), "freezes"))
        job = play(kind, [*script, (3, USER, 1)], size=size, gpus=chance.choice([None, tuple(range(size))]))
        assert job.seconds < 3 + 5 + 3 + 5 + 4, (seed, script)  # patience, the check on GPUs, force, and salvage


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_survivor_that_is_slow_to_answer_still_gives_the_weights(size):
    script = [(1, 0, "lags", 2.5), (1, 1, "dies"), *((1, rank, "freezes") for rank in range(2, size))]
    job = play("launch", script, size=size)
    assert job.outcome.with_weights.rank == 0 and job.outcome.with_weights.message.weights.delta == (0, 0)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_survivors_that_never_answer_get_three_seconds_in_all(size):
    job = play("launch", [(1, 0, "dies"), *((1, rank, "freezes") for rank in range(1, size))], size=size)
    assert job.outcome.with_weights is None and 4 <= job.seconds < 4.5
