"""The notice comes when no rank makes progress, says where each is, and ends nothing."""

import random

import pytest
from scripted_ranks import USER, play

from nbddp._protocol import messages

STOP = (9, USER, 2)


@pytest.mark.parametrize("kind", ["launch", "cell"])
def test_it_comes_after_five_seconds_and_goes_with_the_next_step(kind):
    script = [(1, 0, "computes", 4), (1, 1, "computes", 9), (20, 0, "goes_on"), (20, 1, "goes_on")]
    job = play(kind, script, steps=20)
    (came, text), *_, (went, nothing) = job.screen.notices
    assert text == "No progress for 5 s: rank 0 is at train.py, line 4; rank 1 is at line 9."
    assert 6 <= came < 6.4 and 20 < went < 20.4 and nothing is None and job.failure is None


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (("computes", 9), "ranks 0, 2 wait in all_reduce at train.py, line 4; rank 1 is at line 9."),
        (("freezes",), "rank 1 is suspended or frozen, last seen at line 1."),
        (("waits_in", "all_reduce", 4), " s: ranks 0, 1, 2 wait in all_reduce at train.py, line 4."),
    ],
)
def test_it_says_where_each_rank_is(second, expected):
    job = play("launch", [*((1, rank, "waits_in", "all_reduce", 4) for rank in (0, 2)), (1, 1, *second), STOP], size=3)
    assert expected in job.screen.notices[-1][1]


@pytest.mark.parametrize("kind", ["launch", "cell"])
def test_collectives_that_can_never_match_are_an_error(kind):
    script = [*((1, rank, "waits_in", "all_reduce", 4) for rank in (0, 2)), (1, 1, "waits_in", "broadcast", 9)]
    for rank, name in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        script.append((2, rank, "says", messages.Inspection({"0": name}, numbers={"0": 7})))
    text = play(kind, script, size=3).failure.text
    assert "don't match: ranks 0, 2 wait in all_reduce at train.py, line 4; rank 1 waits in broadcast at line 9" in text


def test_ranks_on_gpus_have_a_minute_to_start():
    script = [(0, 0, "is_starting"), (0, 1, "is_starting"), (70, USER, 2)]
    assert 60 < play("launch", script, gpus=(0, 1)).screen.notices[0][0] < 60.5


def test_any_sign_of_work_on_any_rank_keeps_it_away_and_no_rank_is_questioned():
    signs = [messages.Output("stdout", "."), messages.Progress([], []), messages.Ask("next", waits=False)]
    for seed in range(30):
        chance, now = random.Random(seed), 0
        script = [(0.5, rank, "computes", 1) for rank in range(3)]
        for _ in range(5):
            script.append((now := now + chance.uniform(0, 3.9), chance.randrange(3), "says", chance.choice(signs)))
        job = play("launch", [*script, *((now + 1, rank, "finishes") for rank in range(3))], size=3)
        assert not job.screen.notices and not any(job.ranks.told(messages.Inspect)), seed
