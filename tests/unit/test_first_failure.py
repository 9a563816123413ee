"""Of all that goes wrong in a job, the supervisor reports the cause."""

import random
import signal

import pytest
from scripted_ranks import USER, play

from nbddp._protocol import messages

pytestmark = pytest.mark.parametrize("kind", ["launch", "cell"])


def test_an_error_is_reported_at_once_and_once(kind):
    job = play(kind, [(1, 1, "raises", "bad batch\nof two lines")])
    assert (job.failure.rank, job.failure.summary) == (1, "rank 1 raised ValueError: bad batch")
    assert len(job.screen.failures) == 1 and "of two lines" in job.screen.failures[0] and job.seconds < 1.5


def test_the_earlier_of_two_errors_wins_though_it_is_slower_to_send(kind):
    job = play(kind, [(0, 0, "packs_for", 0.8), (1, 0, "raises", "first"), (1.1, 1, "raises", "second")])
    assert job.failure.summary.endswith("first")


def test_an_exception_that_takes_seconds_to_send_is_not_hidden_by_its_consequences(kind):
    slow = [(0, 0, "packs_for", 10), (1, 0, "raises", "the cause")]
    # As after `finally: destroy_process_group()`.
    assert play(kind, [*slow, (1.1, 1, "loses_its_peer")]).failure.rank == 0
    stranded = [(1, 1, "finishes"), (1, 2, "waits_in", "all_reduce", 3)]
    assert play(kind, slow + stranded, size=3).failure.rank == 0


def test_a_lost_connection_with_no_cause_is_reported_after_a_second(kind):
    job = play(kind, [(1, 0, "loses_its_peer")])
    assert "closed by peer" in job.failure.summary and 2 <= job.seconds < 2.6


def test_a_lost_connection_waits_for_the_news_of_a_silent_nodes_death(kind):
    job = play(kind, [(1, 1, "freezes"), (1.1, 0, "loses_its_peer"), (40, 1, "dies", None)])
    assert job.failure.summary.startswith("rank 1 was lost")


def test_a_rank_that_stays_silent_delays_the_report_by_a_minute_or_until_an_interrupt(kind):
    script = [(1, 1, "freezes"), (1.1, 0, "loses_its_peer")]
    job = play(kind, script)
    assert job.failure.rank == 0 and 61 < job.seconds < 68
    assert play(kind, [*script, (5, USER, 1)]).seconds < 12


def test_a_death_comes_before_the_abort_that_it_caused(kind):
    job = play(kind, [(1, 0, "dies", -signal.SIGABRT), (1, 1, "dies", -signal.SIGKILL)])
    assert job.failure.summary.startswith("rank 1 was killed by SIGKILL") and "out of memory" in job.failure.text


def test_status_zero_is_no_success_and_the_last_output_is_quoted(kind):
    job = play(kind, [(1, 1, "says", messages.Output("stdout", "bye\n")), (1, 1, "dies", 0)])
    assert job.failure.text == "rank 1 exited with status 0 before it had finished.\nIts last output:\n    bye"


@pytest.mark.parametrize("between", ["", messages.GOES_ON], ids=["a heartbeat", "the end of a stall"])
@pytest.mark.parametrize("has_finished", [False, True])
def test_nothing_that_is_heard_during_or_after_a_crash_erases_its_stack(kind, between, has_finished):
    pieces = ['Fatal Python error: Aborted\n\nCurrent thread 0x1:\n  File "tra', between, 'in.py", line 9 in step\n']
    script = [(1 + at / 2, 1, "says", messages.Output("stack", text)) for at, text in enumerate(pieces) if text]
    script += [(0, 1, "packs_for", 10), (2.2, 1, "finishes")] * has_finished
    assert "train.py, line 9, in step" in play(kind, [*script, (2.5, 1, "dies", -signal.SIGABRT)]).failure.text


def test_waiting_for_a_finished_rank_is_a_failure_and_working_on_alone_is_not(kind):
    job = play(kind, [(1, 0, "finishes"), (1, 1, "waits_in", "all_reduce", 7)])
    assert "rank 0 has finished" in job.failure.text and "all_reduce at train.py, line 7" in job.failure.text
    assert job.seconds < 3
    assert play(kind, [(1, 0, "finishes"), (1, 1, "computes", 7), (30, 1, "finishes")]).failure is None


@pytest.mark.parametrize("sequel", [("finishes",), ("waits_in", "all_reduce", 7)], ids=lambda each: each[0])
def test_a_save_is_one_ranks_alone_only_if_the_other_has_not_come_to_it(kind, sequel):
    alone = play(kind, [(1, 0, "waits_in_save", 5), (1.5, 1, *sequel)])
    assert alone.failure.summary.startswith("rank 0 called nbddp.save, and rank 1 did not") and alone.seconds < 3
    # Both leave the save together, but for two seconds all news from rank 0 says that it is still there.
    together = [(at, rank, *step) for rank in (0, 1) for at, *step in [(1, "waits_in_save", 5), (2, "goes_on")]]
    sequels = [(at, rank, *step) for rank in (0, 1) for at, step in [(2.1, sequel), (6, ["finishes"])]]
    assert play(kind, [(0, 0, "lags", 2), *together, *sequels]).failure is None


def test_a_message_is_awaited_in_vain_only_if_the_wait_outlasts_the_senders_end(kind):
    waits = [(1, 0, "waits_in", "recv", 7), (4, 1, "finishes")]
    in_vain = play(kind, waits)
    assert "rank 1 has finished" in in_vain.failure.text and in_vain.seconds < 6
    assert play(kind, [*waits, (4.3, 0, "goes_on"), (6, 0, "finishes")]).failure is None


def test_collectives_of_different_sizes_name_each_ranks_place(kind):
    job = play(kind, [(1, 0, "waits_in", "broadcast", 4), (1.1, 1, "raises", "op.preamble.length <= op.nbytes")])
    assert "don't match: rank 0 was in broadcast at train.py, line 4; rank 1" in job.failure.summary


@pytest.mark.parametrize("cause", [("raises", "the cause"), ("dies", -signal.SIGSEGV)], ids=lambda each: each[0])
def test_the_cause_is_found_in_whatever_order_the_news_arrives(kind, cause):
    for seed in range(100):
        chance = random.Random(seed)
        size, at = chance.randint(2, 6), chance.uniform(0.1, 1)
        culprit, *others = chance.sample(range(size), size)
        script = [(0, rank, "lags", chance.uniform(0, 0.3)) for rank in range(size)]
        script += [(0, culprit, "packs_for", chance.uniform(0, 0.6)), (at, culprit, *cause)]
        for rank in others:
            if sequel := chance.choice([("loses_its_peer",), ("waits_in", "all_reduce", 3), ("finishes",), None]):
                script.append((at + chance.uniform(0, 0.2), rank, *sequel))
        job = play(kind, script, size=size)
        assert job.failure.rank == culprit and len(job.screen.failures) == 1, (seed, job.failure.text)
        assert job.failure.summary.endswith(("the cause", "SIGSEGV.")), (seed, job.failure.text)
