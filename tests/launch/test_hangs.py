"""Nothing hangs in silence."""

import html
import re

import pytest
import torch

HAS_RECORDER = torch.__version__ >= "2.10"  # for gloo, and on by default
WAYS = pytest.mark.parametrize("way", ["launch(job, nprocs=3)", "%%ddp 3 --devices cpu\njob()"], ids=["launch", "cell"])


@pytest.mark.anywhere
def test_the_notice_names_each_ranks_line_and_goes_away(nb):
    @nb.run
    def _():
        global job
        import ctypes
        import threading

        def job():
            rank, lock = nbddp.rank(), threading.Lock()
            if rank == 1:
                time.sleep(8)
            if rank == 2:
                lock.acquire(), lock.acquire(timeout=8)
            if rank == 3:
                ctypes.PyDLL(None).sleep(8)
            if rank == 4:
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            else:
                dist.all_reduce(torch.ones(1))
            while True:
                nbddp.log(x=1), time.sleep(0.1)

    cell = nb.start("launch(job, nprocs=6);")
    page = nb.wait_for_page(cell, " s: ranks 0, 5 wait")  # a slow start may get a notice of its own before
    notice = re.search(r"No progress for \d s: (.*?)\.<", page)[1]
    assert re.sub(r"In\[\d+\]", "In[N]", notice).split("; ") == [
        "ranks 0, 5 wait in all_reduce at Cell In[N], line 15",
        "rank 1 is at line 7",
        "rank 2 is at line 9",
        "rank 3 is at line 11, in C code that holds the GIL",
        f"rank 4 {'waits in all_reduce' if HAS_RECORDER else 'is'} at line 13",
    ]
    nb.read_until(lambda: "No progress" not in cell.pages[-1])
    assert "running" in cell.pages[-1]
    nb.interrupt()
    assert nb.finish(cell).error["ename"] == "Interrupted"


@pytest.mark.slow
def test_in_text_with_a_suspended_rank_and_a_cleanup_that_hides_an_error(nb):
    @nb.run
    def _():
        global job

        def job():
            try:
                time.sleep(0.5)
                os.kill(os.getpid(), 19) if nbddp.rank() else {}["key"]
            finally:
                dist.barrier()

    cell = nb.start("%%ddp 2 --devices cpu --display none\njob()")
    nb.wait_for_output(cell, "No progress")
    assert re.search("rank 0 waits in barrier at .*, while handling KeyError: key; rank 1 is suspended", cell.notes[0])
    for rank in nb.ranks():
        rank.resume()
    assert nb.finish(cell).error["ename"] == "KeyError" and len(cell.notes) == 1


@WAYS
@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
@pytest.mark.anywhere
def test_uneven_data_is_an_error_that_says_so(trainer, way, ending):
    trainer.run(f"""
        def job():
            train(3 if nbddp.rank() == 1 else 4)
            {ending}
    """)
    cell = trainer.fail(way, "WorkerError")
    assert re.search("rank 1 has finished, after 3 optimizer steps.*\n.*uneven", cell.error["evalue"])
    assert "No progress" not in html.unescape("".join(cell.pages))
    trainer.run(way.replace("job", "train"))


def test_waiting_for_a_message_from_a_finished_rank_is_an_error(nb):
    assert (
        "waits in recv"
        in nb.fail("launch(lambda: nbddp.rank() or dist.recv(torch.ones(1), 1))", "WorkerError").traceback
    )


@WAYS
@pytest.mark.slow
def test_working_on_after_the_others_have_finished_is_no_error(trainer, way):
    @trainer.run
    def _():
        global job

        class SlowBackward(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, grad: time.sleep(1) or grad)

        def job():
            pair = dist.new_group([0, 1])
            train()
            if nbddp.rank() < 2:
                dist.send(torch.ones(1), 0) if nbddp.rank() else dist.recv(torch.ones(1), 1)
                time.sleep(nbddp.rank())
                dist.barrier(pair)
            if nbddp.is_main():
                SlowBackward.apply(model(X)).sum().backward()
                with torch.no_grad():
                    torch.save(nbddp.prepare(model)(X), "outputs.pt")

    assert trainer.run(way).notes == []


@pytest.mark.parametrize(
    ("nprocs", "first", "then"),
    [
        (2, "pass", "dist.send(one, 0) if rank else dist.recv(one, 1)"),
        (2, "pass", "dist.new_group([0, 1])"),
        (3, "pass", "dist.send(one, 0) if rank == 2 else rank or dist.recv(one, 2)"),
        (
            3,
            "dist.recv(one, 0) if rank == 2 else rank or dist.send(one, 2)",
            "dist.gather(one, None if rank else [one.clone() for _ in range(3)])",
        ),
    ],
    ids=["recv", "new_group", "recv beside a finished rank", "gather after a send"],
)
@pytest.mark.slow
def test_waiting_for_a_slow_rank_that_then_finishes_is_no_error(nb, nprocs, first, then):
    nb.run(f"""
        def job():
            one, rank = torch.ones(1), nbddp.rank()
            {first}
            time.sleep(2 * (rank == {nprocs - 1}))
            {then}
            time.sleep(0.5 * (rank == 0))

        assert launch(job, nprocs={nprocs}).status == "finished"
    """)


@pytest.mark.slow
def test_collectives_that_can_never_match_end_a_launch_and_a_cell(trainer):
    """They wait for each other here, as all that do not match do over NCCL."""
    trainer.run("""
        def job():
            net = nbddp.prepare(model)
            for step in range(5):
                if step == 3 and nbddp.is_main():
                    break
                opt.zero_grad(), net(X).sum().backward(), opt.step()
            dist.barrier()
    """)
    for source in "launch(job)", "%%ddp 2 --devices cpu\njob()":
        text = trainer.fail(source, "WorkerError").error["evalue"]
        assert re.search(r"don't match: rank 0 waits in barrier at .*line 7; rank 1 waits in .* at line 6", text), text
    trainer.run("%%ddp\nassert nbddp.gather(nbddp.rank()) == [0, 1]")
