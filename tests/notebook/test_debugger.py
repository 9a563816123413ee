"""pdb and input() in a rank, answered from the notebook."""

import time

import pytest
import torch
from cell_code import cell_text


@cell_text
def FAILS():
    global check, job

    def check(batch, threshold):
        connection, huge = open(os.devnull), torch.zeros(20_000_000, 2)  # noqa: F841
        assert nbddp.rank() != 1, "bad batch"

    def job():
        train()
        check(torch.arange(3) + nbddp.rank(), 0.5)
        dist.barrier()


@pytest.mark.anywhere
def test_after_a_failed_launch_no_rank_stays_and_the_variables_are_there(trainer):
    trainer.run(FAILS)
    assert "%ddp debug" in trainer.fail("launch(job)", "AssertionError").traceback
    trainer.check_clean()
    questions = ("p batch.tolist(), threshold", "p huge.shape, connection", "up", "p type(check).__name__", "q")
    cell, _ = trainer.converse("%ddp debug", *questions)
    for text in (
        'assert nbddp.rank() != 1, "bad batch"'[-11:],
        "([1, 2, 3], 0.5)",
        "[20000000, 2]",
        "not copied",
        "job",
    ):
        assert text in cell.stdout, cell.stdout
    assert "rank 1" in trainer.converse("%ddp debug 0")[0].error["evalue"]
    trainer.run("launch(train)")
    assert "no failed frames" in trainer.converse("%ddp debug")[0].error["evalue"]


@pytest.mark.anywhere
def test_after_a_failed_cell_it_is_on_the_live_rank(trainer):
    trainer.run(FAILS)
    trainer.fail("%%ddp 2 --devices cpu\njob()", "AssertionError")
    cell, prompts = trainer.converse("%ddp debug", "p batch, connection.name, huge.sum()", "where", "q")
    assert prompts == ["[rank 1] (Pdb) "] * 3 and cell.error is None
    assert "(tensor([1, 2, 3]), '/dev/null', tensor(0.))" in cell.stdout and "nbddp/" not in cell.stdout
    assert "front end" in trainer.fail("%ddp debug", "RuntimeError").error["evalue"]
    trainer.run("%%ddp\ntrain()")
    assert "no failed frames" in trainer.converse("%ddp debug")[0].error["evalue"]


@pytest.mark.parametrize("way", ["launch(job, timeout=1);", "%%ddp 2 --devices cpu --timeout 1\njob()"])
@pytest.mark.anywhere
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch cannot change the timeout of a gloo group")
def test_breakpoint_on_one_rank_while_the_other_waits_past_its_timeout(nb, way):
    @nb.run
    def _():
        global job

        def job():
            x = torch.tensor([1.0])
            if nbddp.rank() == 1:
                breakpoint()
            dist.all_reduce(x)
            print("sum", x.item())

    cell, prompts = nb.converse(way, "print('in', nbddp.rank())", lambda: time.sleep(1.5) or "x += 4", "c")
    assert cell.error is None and "in 1" in cell.stdout and "sum 6.0" in cell.stdout and "rank 1" in prompts[0]


@pytest.mark.anywhere
def test_several_ranks_take_turns(nb):
    @nb.run
    def _():
        global job
        import getpass

        def job():
            return input("name? "), getpass.getpass()

    _, prompts = nb.converse("run = launch(job)", *"abcd")
    assert [prompt[9:] for prompt in prompts] == ["name? ", "Password: "] * 2 and prompts[0][:9] == prompts[1][:9]
    assert sorted(nb.value("run.rank_values")) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    "asks",
    [
        "input()",
        "breakpoint()",
        "next(iter(DataLoader([1], num_workers=1, collate_fn=input, multiprocessing_context='fork')))",
    ],
)
def test_with_nobody_to_ask_it_fails_clearly(nb, asks):
    nb.run(f"from torch.utils.data import DataLoader\ndef job():\n    {asks}\n    return 1")
    assert "Pass the value in" in nb.fail("launch(job)", "EOFError").error["evalue"]


@pytest.mark.parametrize("asks", ["input()", "breakpoint()"])
def test_an_interrupt_at_a_prompt_stops_the_run(trainer, asks):
    trainer.run(f"def job():\n    train()\n    {asks}\n    train(10**9)")
    cell = trainer.start("launch(job)", allow_stdin=True)
    trainer.client.get_stdin_msg(timeout=60)
    trainer.interrupt()
    assert trainer.finish(cell).error["ename"] == "Interrupted" and trainer.value("len(opt.state)") == 4


@pytest.mark.parametrize("way", ["launch(job)", "%%ddp 2 --devices cpu\njob()"], ids=["launch", "cell"])
def test_q_stops_all_ranks_as_an_interrupt_does(trainer, way):
    @trainer.run
    def _():
        global before, job
        before = snapshot(model)

        def job():
            for step in range(10**6):
                train(1)
                time.sleep(0.2 if step < 3 else 0)
                if step >= 3 and nbddp.rank() == 1:
                    breakpoint()

    cell, _ = trainer.converse(way, "up", "up", "where", "q")
    assert cell.error["ename"] == "Interrupted" and "between two iterations" in cell.error["evalue"], cell.traceback
    assert "Oldest frame" in cell.stdout and "nbddp/_" not in cell.stdout
    assert any("at a prompt" in page for page in cell.pages) and not trainer.value("same(before, snapshot(model))")


@pytest.mark.parametrize("is_slow", [False, True], ids=["at once", "the stop arrives inside pdb"])
def test_q_in_a_job_with_no_loop_runs_no_further_line(nb, is_slow):
    @nb.run
    def _():
        import bdb

        def job(is_slow):
            set_quit = bdb.Bdb.set_quit

            def wait_for_the_stop(_):
                bdb.Bdb.set_quit = set_quit
                time.sleep(60)

            bdb.Bdb.set_quit = wait_for_the_stop if is_slow else set_quit
            breakpoint()
            open("after", "w").close()

    cell, _ = nb.converse(f"launch(job, {is_slow}, nprocs=1)", "q")
    assert cell.error["ename"] == "Interrupted" and not (nb.folder / "after").exists() and "Bdb" not in cell.stderr


def test_a_background_run_that_failed_needs_no_wait_and_plain_debug_points_here(nb):
    @nb.run
    def _():
        global run

        def job(secret=41):
            1 / 0

        run = launch(job, background=True)
        while run.status == "running":
            time.sleep(0.01)

    assert "42" in nb.converse("%ddp debug", "p secret + 1", "q")[0].stdout
    nb.fail("run.wait()", "ZeroDivisionError")
    assert "%ddp debug" in nb.converse("%debug", "q")[0].stderr


@pytest.mark.parametrize("mode", ["html", "widget", "text"])
def test_no_display_lands_in_the_middle_of_a_transcript(nb, mode):
    nb.run("%%ddp 1 --devices cpu\npass")
    source = f"%%ddp --display {mode}\nbreakpoint()\nx = 1"
    cell, _ = nb.converse(source, lambda: time.sleep(0.4) or "p 'one'", "p 'two'", "c")
    outputs = [each for each in cell.messages if each["msg_type"] in ("stream", "display_data")]
    in_transcript = [each["content"].get("name") == "stdout" for each in outputs]
    assert "'two'" in cell.stdout and all(in_transcript[in_transcript.index(True) : -1 if mode == "text" else None])
    assert mode == "text" or (not in_transcript[0] and any("rank 0 asked for input" in page for page in cell.pages))
