"""What a launch does after a failure: try again, or keep what it can."""

import random

from scripted_ranks import USER, play

from nbddp._protocol import messages


def test_a_job_is_tried_until_it_finishes_or_the_restarts_are_used_up():
    for seed in range(100):
        chance = random.Random(seed)
        failing, allowed = chance.randint(0, 4), chance.randint(0, 3)
        faults = [("raises", "oops"), ("dies",), ("loses_its_peer",)]
        scripts = [[(chance.uniform(0.01, 0.4), chance.randrange(2), *chance.choice(faults))] for _ in range(failing)]
        job = play("launch", *scripts, steps=5, max_restarts=allowed)
        restarts = min(failing, allowed)
        assert job.status.state == ("finished" if failing <= allowed else "failed"), seed
        counts = [ranks[1].orders[0].env["TORCHELASTIC_RESTART_COUNT"] for ranks in job.attempts]
        assert counts == [str(number) for number in range(restarts + 1)], seed
        notes = [note.partition(", since rank")[0] for note in job.screen.notes]
        assert notes == [f"Restart {number + 1} of {allowed}, from the start" for number in range(restarts)], seed
        assert len(job.screen.failures) == min(failing, allowed + 1), seed
        assert job.failure is None or job.failure.rank == scripts[allowed][0][1], seed


def test_a_failure_during_a_stop_is_not_restarted():
    job = play("launch", [(1, 1, "computes", 1), (2, USER, 1), (3, 1, "raises", "oops")], max_restarts=3)
    assert len(job.attempts) == 1 and job.status.state == "failed"


def test_an_interrupt_between_two_attempts_starts_no_ranks():
    job = play("launch", [(0, 0, "never_exits"), (1, 1, "raises", "oops"), (2, USER, 1)], max_restarts=3)
    assert len(job.attempts) == 1 and job.status.state == "stopped" and job.seconds < 2.2


def test_the_weights_come_from_a_rank_that_can_answer_and_the_frames_from_the_one_that_raised():
    job = play("launch", [(1, 1, "raises", "oops")], size=3)
    assert (job.outcome.with_weights.rank, job.outcome.frames.rank) == (1, 1)
    assert all(job.ranks.told(messages.Abandon))
    job = play("launch", [(1, 0, "freezes"), (1, 1, "dies")], size=3)
    assert job.outcome.with_weights.rank == 2 and job.seconds < 2.5
    job = play("launch", [(1, 0, "freezes"), (1, 1, "dies")])
    assert job.outcome.with_weights is None and job.outcome.why_no_weights == "no rank still held them"
