"""What is shown of a job, and that showing it can never harm it."""

import pytest
from scripted_ranks import play

from nbddp._protocol import messages
from nbddp._supervisor.observers import Observer

NEWS = {
    "output": messages.Output("stdout", "hello\n"),
    "note": messages.Note("a note"),
    "show": messages.Show({}),
    "log_record": messages.LogRecord({}, []),
    "metrics": messages.Progress([], [("loss", 0, 0.5, 0.0)]),
}


@pytest.mark.parametrize("method", [*NEWS, "refresh", "write", "failure", "close"])
def test_an_observer_that_raises_is_switched_off_with_one_note_and_the_job_goes_on(method):
    calls = []

    def broken(*_, **__):
        calls.append(method)
        raise OSError("full")

    tracker = type("Tracker", (Observer,), {"label": "The tracker", method: broken})()
    script = [(at, 0, "says", message) for at in (0.1, 0.2) for message in NEWS.values()]
    failing = [(0.1, 1, "raises", "oops")]
    job = play("launch", failing, failing, script, steps=5, observers=[tracker], max_restarts=2)
    assert job.status.state == "finished" and len(job.outcome.returned) == 2 and calls == [method]
    about = [note for note in job.screen.notes if "tracker" in note]
    assert about == ["The tracker failed (OSError: full), so it is off. The run goes on."]
    assert job.screen.text == "hello\nhello\n" and job.screen.is_closed and job.status.metrics["loss"] == [0.5]
    assert len(job.ranks.told(messages.Answer)[0]) == 2  # a rank waits for its `display` to be shown


def test_a_warning_is_shown_once_with_its_ranks_even_if_it_is_the_last_thing_that_happens():
    everywhere, late = messages.Alert("a", "on all\n"), messages.Alert("b", "late\n")
    script = [(0.1 * rank, rank, "says", everywhere) for rank in range(3)]
    script += [(0.3, 2, "says", messages.Output("stderr", "NCCL WARN slow\nchatter\n")), (1.95, 1, "says", late)]
    job = play("launch", script, size=3, steps=20)
    assert job.screen.text == "[ranks 0, 1, 2] on all\n[rank 2] NCCL WARN slow\n[rank 1] late\n"


def test_a_mistake_is_found_however_far_one_rank_is_ahead():
    def evidence(at, rank, order):
        return at, rank, "says", messages.Evidence("order", "loader", "", (order, None))

    ahead = [evidence(0.1 + 0.01 * step, 0, step) for step in range(3)]
    same = [evidence(0.3 + 0.01 * step, 1, step) for step in range(3)]
    apart = [evidence(0.3 + 0.01 * step, 1, 2 * step) for step in range(3)]
    assert play("launch", ahead + same, steps=5).failure is None
    assert "different orders" in play("launch", ahead + apart, steps=5).failure.text
