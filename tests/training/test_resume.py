"""A run that is killed and resumed equals one that never was, bit for bit, on four ranks."""

import random
import signal
import time

import pytest
from kernels import PRELUDE, TRAINING, is_running, wait_until
from resumable import JOB

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [pytest.param("dict()", marks=pytest.mark.anywhere), "dict(workers=0, at_the_top=True)", "dict(anew=True)"],
)
def test_max_restarts_from_every_kind_of_place(trainer, options):
    trainer.run(JOB)
    cell = trainer.run(f"""
        DEATHS = [1, 3, 5, 7, 10, 11]  # the first step, an unsaved one, an epoch's last, and so on

        def die(step):
            count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            if DEATHS[count : count + 1] == [step] and nbddp.rank() == step % 4:
                os._exit(1) if step % 2 else 1 / 0

        whole = launch(job, nprocs=4, kwargs={options}, seed=3, run_dir="whole")
        run = launch(job, nprocs=4, kwargs=dict({options}, hook=die), seed=3, run_dir="broken", max_restarts=6)
        equal(run, whole)
        assert run.metrics.steps("loss") == list(range(15)) and open("broken/errors.log").read().count(" rank ") == 6
    """)
    assert len(cell.notes) == 6 and "Restart 6 of 6, from the last checkpoint, since rank 3" in cell.notes[-1]


@pytest.mark.timeout(400)  # three kernels, and two whole runs on four ranks with workers
def test_killed_at_random_moments(new_kernel, tmp_path):
    def start_kernel():
        kernel = new_kernel(prelude=PRELUDE + TRAINING)
        kernel.run(JOB)
        return kernel

    kernel, moments, folder = start_kernel(), random.Random(0), tmp_path / "broken"
    last, whole = folder / "checkpoints" / "last.pt", str(tmp_path / "whole")
    kernel.run(f"launch(job, 16, nprocs=4, seed=5, run_dir={whole!r})")
    resume = f"run = launch(job, 16, nprocs=4, seed=5, run_dir={str(folder)!r}, resume=True)"
    for victim in ("rank", "server", "rank", "kernel in a save", "rank", "kernel"):
        saved = last.stat().st_mtime_ns if last.exists() else 0
        cell = kernel.start(resume)
        wait_until(lambda saved=saved: last.exists() and last.stat().st_mtime_ns != saved, 60)
        (server,) = kernel.fork_servers()
        ranks = [each for each in server.children() if each in kernel.ranks()]
        if victim == "kernel in a save":
            while not list(last.parent.glob(".nbddp-unfinished*")):
                pass
        else:
            time.sleep(moments.uniform(0, 0.1))
        {"rank": moments.choice(ranks), "server": server}.get(victim, kernel.process).send_signal(signal.SIGKILL)
        if "kernel" in victim:
            wait_until(lambda ranks=ranks: not any(map(is_running, ranks)))
            kernel = start_kernel()
            assert kernel.value(f"nbddp.load_run({str(folder)!r}).status") == "failed"
        else:
            assert kernel.finish(cell).error["ename"] == "WorkerError"
    kernel.run(f"{resume}\nequal(nbddp.load_run({str(folder)!r}), nbddp.load_run({whole!r}))")
    assert sorted(path.name for path in last.parent.iterdir()) == ["best.pt", "last.pt"]
    kernel.check_clean()


def test_in_cells(trainer):
    trainer.run(JOB)
    trainer.run("whole = launch(job, nprocs=3, seed=1, run_dir='whole')")
    trainer.fail(
        "%%ddp 3 --devices cpu --seed 1 --run-dir cells\njob(hook=lambda step: 1 / (step - 9))", "ZeroDivisionError"
    )
    assert "--resume" in trainer.fail("%%ddp --run-dir cells\njob()", "FileExistsError").error["evalue"]
    trainer.fail("%%ddp\njob(hook=lambda step: 1 / (step - 12))", "ZeroDivisionError")  # goes on in the same folder
    trainer.run("%%ddp --fresh --run-dir cells --resume\njob()")
    trainer.run("equal(nbddp.last_run(), whole)")
