"""The first failure is the one reported, and nothing is left behind."""

import os
import re
import signal

import pytest
from cell_code import cell_text
from kernels import TRAINING, is_running, wait_until


@cell_text
def HANG():
    global before, hang

    def hang():
        train()
        batches = iter(torch.utils.data.DataLoader(X, num_workers=1))
        next(batches)
        nbddp.barrier()
        print("hanging", flush=True)
        dist.barrier() if nbddp.rank() else time.sleep(600)

    before = snapshot(model)


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.anywhere
def test_an_exception_on_one_rank_while_the_others_wait(trainer, rank):
    trainer.run(f"""
        class Diverged(ArithmeticError):
            pass

        def check(value):
            if nbddp.rank() == {rank}:
                raise Diverged("loss is nan", value)

        def job():
            train()
            check(7)
            dist.barrier()

        before = snapshot(model)
    """)
    cell = trainer.fail("launch(job, nprocs=3)", "Diverged")
    assert f"Raised on rank {rank} of 3." in cell.traceback
    assert re.search(r"(Cell In.*, line 10,|\.py) in job.*\n(.*\n)*-+> 10 +check\(7\)", cell.traceback), cell.traceback
    assert re.search(r'-+> 6 +raise Diverged\("loss', cell.traceback), cell.traceback
    assert "nbddp/" not in cell.traceback

    @trainer.run
    def _():
        assert type(sys.last_value) is Diverged and sys.last_value.args == ("loss is nan", 7)  # noqa: F821
        run = nbddp.last_run()
        assert run.status == "failed" and len(run.metrics["loss"]) == 3
        assert same(before, snapshot(model)) and not opt.state
        launch(train, nprocs=3)
        assert same(run.weights, snapshot(model))


def test_the_users_own_cleanup_does_not_shift_the_blame(nb):
    @nb.run
    def _():
        global job

        def job():
            try:
                if nbddp.rank() == 2:
                    raise KeyError("the cause")
                dist.barrier()
            finally:
                dist.destroy_process_group()
                time.sleep(0.3 * (nbddp.rank() == 2))

    assert "rank 2" in nb.fail("launch(job, nprocs=3)", "KeyError").traceback


@pytest.mark.parametrize(
    ("raises", "name", "text"),
    [
        ("raise TwoArguments(1, 2)", "TwoArguments", "1 and 2"),
        ("raise HoldsLock()", "HoldsLock", "held: False"),
        ("raise ValueError(threading.Lock())", "ValueError", "unlocked"),
        ("open('missing')", "FileNotFoundError", "'missing'"),
        ("raise ExceptionGroup('both', [ValueError(), KeyError()])", "ExceptionGroup", "both"),
        ("(lambda f: f(f))(lambda f: f(f))", "RecursionError", "recursion"),
        ("next(iter(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: {}[0])))", "KeyError", "0"),
        ("sys.exit(3)", "WorkerError", "sys.exit(3)"),
        ("input()", "EOFError", ""),
    ],
)
def test_awkward_exceptions_keep_their_type_and_text(nb, raises, name, text):
    nb.run(f"""
        import threading

        class TwoArguments(Exception):
            def __init__(self, a, b): super().__init__(f"{{a}} and {{b}}")

        class HoldsLock(Exception):
            def __init__(self): self.lock = threading.Lock()
            def __str__(self): return f"held: {{self.lock.locked()}}"

        def job():
            {raises}
    """)
    nb.run(f"""
        with pytest.raises(eval({name!r}, globals(), dict(WorkerError=nbddp.WorkerError))) as caught:
            launch(job)
        assert {text!r} in str(caught.value), str(caught.value)
    """)


def test_the_cause_of_an_exception_comes_along(nb):
    @nb.raises("ValueError")
    def cell():
        def job():
            try:
                {}["key"]
            except KeyError as error:
                raise ValueError("outer") from error

        launch(job)

    assert "KeyError: 'key'" in cell.traceback and "direct cause" in cell.traceback


@pytest.mark.parametrize(
    ("dies", "words"),
    [
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "memory"]),
        ("os._exit(0)", ["status 0"]),
        ("__import__('ctypes').string_at(0)", ["SIGSEGV", "Cell In[", "line 5, in job\n    __import__"]),
    ],
)
@pytest.mark.anywhere
def test_a_death_is_a_worker_error_and_a_survivor_has_the_weights(trainer, dies, words):
    cell = trainer.fail(
        f"""
        def job():
            train()
            if nbddp.rank() == 1:
                print("last words")
                {dies}
            dist.barrier()

        before = snapshot(model)
        launch(job, nprocs=3)
        """,
        "WorkerError",
    )
    assert all(word in cell.error["evalue"] for word in ["rank 1", "last words", *words]), cell.error["evalue"]

    @trainer.run
    def _():
        assert sys.last_value.rank == 1 and same(before, snapshot(model))
        assert not same(before, nbddp.last_run().weights)


def test_a_collective_times_out(nb):
    cell = nb.fail("launch(lambda: time.sleep(600) if nbddp.rank() else dist.barrier(), timeout=2)", "RuntimeError")
    assert "Timed out" in cell.error["evalue"] and "rank 0" in cell.traceback


@pytest.mark.slow
def test_an_interrupt_while_the_fork_server_warms(new_kernel):
    kernel = new_kernel({"NBDDP_WARM": "0"})
    cell = kernel.start("launch(time.sleep, 600)")
    wait_until(kernel.fork_servers)
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "Interrupted"
    assert kernel.value("launch(nbddp.rank).rank_values") == [0, 1]
    kernel.check_clean()


@pytest.mark.slow
def test_the_fork_server_killed_during_a_run(trainer):
    trainer.run(HANG)
    cell = trainer.start("launch(hang)")
    trainer.wait_for_output(cell, "hanging")
    processes = trainer.ranks()
    trainer.fork_servers()[0].kill()
    assert "fork server died" in trainer.finish(cell).error["evalue"]
    wait_until(lambda: not any(map(is_running, processes)), 5)
    trainer.run("launch(train)")


@pytest.mark.parametrize("moment", ["warming", pytest.param("running", marks=pytest.mark.slow)])
def test_nothing_outlives_a_killed_kernel(new_kernel, moment):
    in_shm = set(os.listdir("/dev/shm"))
    kernel = new_kernel(prelude="import nbddp") if moment == "warming" else new_kernel()
    if moment == "running":
        kernel.run(TRAINING)
        kernel.run(HANG)
        kernel.run("if not (child := os.fork()): time.sleep(600)")  # it must not keep the sockets open
        kernel.wait_for_output(kernel.start("print(child); launch(hang)"), "hanging")
    processes = [each for each in kernel.descendants() if each.cmdline() != kernel.process.cmdline()]
    assert len(processes) == (1 if moment == "warming" else 5)
    kernel.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, processes)), 5)
    assert not kernel.scratch_files() and set(os.listdir("/dev/shm")) <= in_shm


@pytest.mark.slow
def test_launches_leave_descriptors_and_threads_flat(trainer):
    @trainer.run
    def _():
        global one_round

        def one_round():
            run = launch(lambda: (train(), torch.ones(100_000)))
            for job in (lambda: 1 / 0, lambda: os._exit(1)):
                with pytest.raises((ZeroDivisionError, nbddp.WorkerError)):
                    launch(job)
            return run

        one_round()

    (server,) = trainer.fork_servers()
    wait_until(lambda: len(trainer.descendants()) == 1)
    counts = trainer.process.num_fds(), trainer.process.num_threads()
    in_server = server.num_fds()
    trainer.run("runs = [one_round() for _ in range(4)]")
    assert (trainer.process.num_fds(), trainer.process.num_threads()) == counts
    wait_until(lambda: server.num_fds() <= in_server, 5)


@pytest.mark.parametrize(
    "fails",
    [
        "os.kill(os.getpid(), 9)",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("raise KeyError", "os._exit(1)", "sys.exit(1)")),
    ],
)
@pytest.mark.anywhere
def test_the_first_to_fail_is_blamed_every_time(trainer, fails):
    trainer.run(f"""
        def job(culprit, after):
            net = nbddp.prepare(model)
            try:
                fit(net, opt, after if nbddp.rank() == culprit else 100)
            except RuntimeError as error:
                raise ValueError("a framework's own words") from error
            {fails}

        for round in range(8):
            with pytest.raises((KeyError, nbddp.WorkerError)) as caught:
                launch(job, round % 4, round, nprocs=4)
            assert f"rank {{round % 4}}" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    """)


def test_an_exception_that_is_slow_to_send_is_still_the_first(nb):
    @nb.raises("Slow")
    def cell():
        class Slow(Exception):
            def __reduce__(self):
                return time.sleep(0.5) or (Slow, ())

        def job():
            nbddp.barrier()
            raise Slow if nbddp.rank() else time.sleep(0.2) or KeyError

        launch(job)

    assert "rank 1" in cell.traceback


def test_who_holds_the_gpus_memory(nb):
    """The driver's figures are made up here. test_accelerator.py runs out of real memory."""

    @nb.run
    def _():
        from nbddp._kernel.gpus.gpu_holders import explain
        from nbddp._protocol.messages import GpuMemory

        def lines(processes):
            memory = GpuMemory(16 << 30, 1 << 30, 4 << 30, {pid: size << 30 for pid, size in processes.items()})
            text = explain(memory, 3, 1, {0: -10, 1: -11}, {-13: 0}, here=True)
            return [" ".join(line.split()[:5]) for line in text.splitlines()]

        assert lines({-11: 5, os.getpid(): 7, -12: 3}) == [
            "GPU 3 has 16.0 GiB,",
            "7.0 GiB this notebook's kernel",
            "5.0 GiB rank 1",
            "3.0 GiB process -12",
        ]
        assert lines({-99: 15})[1:] == ["11.0 GiB other processes and", "4.0 GiB rank 1"]  # in a container
