"""What a launch can do, done with no kernel to supervise it."""

import subprocess
import sys

import pytest
import resumable
from kernels import TRAINING, wait_until

pytestmark = [pytest.mark.usefixtures("registry"), pytest.mark.slow]


def test_it_saves_and_a_restart_goes_on_from_the_checkpoint(trainer):
    trainer.run(resumable.JOB)

    @trainer.run
    def _():
        global job, equal

        def die_once(step):
            if step == 8 and nbddp.rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os._exit(3)

        whole = launch(job, 2, 0, seed=3, run_dir="whole")
        run = launch(job, 2, 0, kwargs={"hook": die_once}, seed=3, detach=True, max_restarts=1).wait()
        equal(run, whole)
        equal(nbddp.load_run(run.run_dir), whole)
        assert "status 3" in (run.run_dir / "errors.log").read_text()


def test_a_watcher_that_is_killed_costs_nothing(trainer, registry):
    @trainer.run
    def _():
        global run

        def job():
            while not nbddp.broadcast(os.path.exists("enough")):
                train(1)
            return "done"

        run = launch(job, detach=True, run_dir="a")

    watch = "import nbddp; run = nbddp.load_run('a'); print(run.status, flush=True); run.wait()"
    env = {**trainer.process.environ(), **registry.env}
    with subprocess.Popen([sys.executable, "-c", watch], cwd=trainer.folder, env=env, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline() == b"running\n"
        finally:
            other.kill()
    steps = trainer.value("len(run.metrics.get('loss', ()))")
    wait_until(lambda: trainer.value("len(run.metrics.get('loss', ()))") > steps)
    trainer.run("open('enough', 'w').close(); assert run.wait().value == 'done' and same(snapshot(model), run.weights)")


def test_it_starts_by_exec_as_on_macos(new_kernel, registry):
    kernel = new_kernel({**registry.env, "NBDDP_START_METHOD": "exec"})
    kernel.run(TRAINING)
    kernel.run("before = snapshot(model); run = launch(train, detach=True).wait()")
    kernel.run("assert same(snapshot(model), nbddp.load_run(run.run_dir).weights) and not same(before, run.weights)")
    wait_until(lambda: not registry.entries() and not registry.supervisors())
