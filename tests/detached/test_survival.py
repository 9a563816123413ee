"""A detached run or sweep, whatever becomes of the kernel that started it."""

import os
import random
import time

import psutil
import pytest
from cell_code import cell_text
from kernels import PRELUDE, TRAINING, wait_until

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("TEST_KILLS", 1))  # of each moment


@cell_text
def JOB():
    global job, wide
    wide = nn.Linear(2500, 2500)  # so that the hand-over and the storing take a while

    def job():
        wide.weight.data += torch.rand(())
        train(40)
        return model(X).sum().item()


# Each is the first sign of a stage. The kill comes a random moment after it.
MOMENTS = {
    "hand-over": lambda folder: (folder / "run.json").exists(),
    "start": lambda folder: (folder / "metrics.jsonl").exists(),
    "training": lambda folder: (
        (folder / "metrics.jsonl").exists() and b"loss" in (folder / "metrics.jsonl").read_bytes()
    ),
    "storing": lambda folder: (folder / "result").exists(),
}


def at_once(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.timeout(200 * ROUNDS)
def test_a_killed_kernel_changes_no_bit(trainer, new_kernel, registry, tmp_path):
    trainer.run(JOB)
    trainer.run("whole = launch(job, in_place=False, seed=7)")
    draw = random.Random(0)
    for number, (moment, has_come) in enumerate(list(MOMENTS.items()) * ROUNDS):
        victim, folder = new_kernel(registry.env), tmp_path / f"run{number}"
        victim.run(TRAINING)
        victim.run(JOB)
        victim.run("launch(int)")
        victim.start(f"launch(job, detach=True, seed=7, run_dir={str(folder)!r})")
        at_once(lambda has_come=has_come, folder=folder: has_come(folder))
        time.sleep(draw.random() * 0.03)
        left = victim.descendants(spares=True)
        victim.process.kill()
        trainer.run(f"run = nbddp.load_run({folder.name!r}); may_be_early = {moment == 'hand-over'}")

        @trainer.run
        def _():
            global may_be_early, run, whole
            try:
                run.wait()
            except nbddp.WorkerError as error:  # before the hand-over there is no run to survive
                assert may_be_early and "kernel or script was killed" in str(error) and not run.metrics
                run = launch(job, detach=True, in_place=False, seed=7, run_dir=run.run_dir, resume=True).wait()
            assert_close(run.all_weights, whole.all_weights, rtol=0, atol=0)
            assert run.value == whole.value and run.metrics == whole.metrics and run.status == "finished"

        registry.check_gone(left)
        wait_until(lambda: not registry.entries() and not registry.supervisors())


def test_a_sweep_and_a_run_outlive_a_restart(new_kernel, registry, tmp_path):
    kernel = new_kernel(registry.env)
    kernel.run(TRAINING)

    @kernel.run
    def _():
        def job(steps):
            while not os.path.exists("go"):
                time.sleep(0.01)
            train(steps)
            return steps

        launch(job, 5, detach=True)
        nbddp.sweep(job, {"steps": [1, 2, 10**9, 3]}, devices="cpu", max_parallel=1, detach=True, run_dir="sweep")

    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(120)
    kernel.process = psutil.Process(kernel.manager.provisioner.pid)
    kernel.run(PRELUDE)
    kernel.run(TRAINING)

    @kernel.run
    def _():
        global run, runs
        (run,) = (each for each in nbddp.list_runs() if not each.params)
        runs = nbddp.list_runs("sweep")
        assert "in job" in run.stacks()[0] and "time.sleep(0.01)" in run.stacks()[1] + run.stacks()[0]

    notice = kernel.run("run")
    kernel.read_until(lambda: "No progress" in notice.pages[-1])
    assert "Cell In[" in notice.pages[-1]

    @kernel.run
    def _():
        open("go", "w").close()
        assert run.wait().value == 5 and same(run.weights, launch(train, 5, in_place=False).weights)

    shown = kernel.run("runs")
    kernel.read_until(
        lambda: "2 done, 0 failed, 1 running, 1 waiting" in shown.pages[-1] and " steps<" in shown.pages[-1]
    )
    processes = registry.processes()
    kernel.run("assert runs.stop().values == [1, 2, None] and runs[2].weights")
    registry.check_gone(processes)
    assert not registry.entries()
