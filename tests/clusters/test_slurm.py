"""What is Slurm's own, against a real one. The tests marked `anywhere` and `on_clusters` have the rest."""

import contextlib
import re
import signal

import pytest
from cell_code import cell_text
from kernels import ON_A_CLUSTER, PRELUDE, TRAINING, wait_until
from local_servers import LocalSlurm, on_node

pytestmark = pytest.mark.slurm

START = PRELUDE + LocalSlurm.prelude + ON_A_CLUSTER


@cell_text
def ENDLESS():
    global endless

    def endless(workers=0, saves=False):
        """Only its first attempt never ends."""
        net, is_first = nbddp.prepare(model), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        start = nbddp.restore({"model": net, "step": 0})["step"] if saves else 0
        for step, _ in enumerate(nbddp.loader(range(10**6), 1, num_workers=workers), start):
            fit(net, opt, 1, step)
            if not is_first:
                return start, os.environ["SLURM_JOB_ID"]
            if step == 2 and saves:
                nbddp.save({"model": net, "step": 3})
            if step == 3:
                print("going", os.environ["SLURM_JOB_ID"], flush=True)
            time.sleep(0.05)


@pytest.fixture
def slurm(cluster, nb):
    """Its queue is empty before the test and after it."""

    def empty():
        nb.run("%ddp stop\nnbddp._cluster.nodes.reservations.retire(bool)")
        cluster.run("scancel", "--user=root")
        wait_until(lambda: not cluster.run("squeue", "--noheader"), 60)

    nb.run(f"{TRAINING}\n{ENDLESS}")
    empty()
    yield cluster
    empty()


def going(kernel, code):
    """Start a cell, and give it with its job's id once it has made a few steps."""
    kernel.wait_for_output(cell := kernel.start(code), "going")
    return cell, re.search(r"going (\d+)", cell.stdout)[1]


def fill_the_cluster(slurm, partition="urgent"):
    every_node = ("--nodes=3", "--exclusive", f"--partition={partition}", "--output=/dev/null")
    return slurm.run("sbatch", "--parsable", *every_node, "--wrap=sleep 600")


def test_a_job_has_what_was_asked_and_is_kept_until_it_is_closed_or_idle(nb, slurm):
    @nb.run
    def cell():
        global asked, job
        asked = dict(time="0:30:00", partition="main", account="lab", cpus=2, memory="3G", mail_type="END", idle=600)
        asked["setup"] = ["echo a line for nobody", "read nothing || export LOADED='a module'"]
        open("data.txt", "w").write("on the shared disk")

        def job():
            names = "SLURM_JOB_ID", "LOADED", "LATER", "SLURM_PROCID"
            return *map(os.environ.get, names), os.uname().nodename, open("data.txt").read(), os.getppid()

        first = launch(job, cluster=nbddp.SlurmCluster(2, **asked)).rank_values
        os.environ["LATER"] = "yes"
        second = launch(job, cluster=nbddp.SlurmCluster(2, **asked)).rank_values
        del os.environ["LATER"]
        number = nbddp.SlurmCluster(2, **asked).job_id
        assert [each[:6] for each in second] == [
            (number, "a module", "yes", None, node, "on the shared disk") for node in ("node1", "node2")
        ]
        assert [(each[0], each[2], each[6]) for each in first] == [(number, None, each[6]) for each in second]

    job = nb.value("nbddp.SlurmCluster(2, **asked).job_id")
    assert any(re.search(rf"2 Slurm nodes \(job {job} has 0:(29:..|30:00) left", page) for page in cell.pages)
    shown = slurm.run("scontrol", "show", "job", job)
    for part in ("TimeLimit=00:30:00", "Account=lab", "NumNodes=2", "NumCPUs=4", "MinMemoryNode=3G", "MailType=END"):
        assert part in shown
    nb.run("mine = nbddp.SlurmCluster(2, **asked)")
    nb.run("%%ddp 1 --devices cpu --cluster mine\npass")
    assert "given back when they end" in nb.run("mine.close()").stderr and slurm.state(job) == "RUNNING"
    nb.run("%ddp stop")
    assert slurm.state(job) != "RUNNING"

    job = nb.value("launch(job, nprocs=1, cluster=new_cluster(1, idle=1)).value[0]")
    wait_until(lambda: slurm.state(job) == "CANCELLED")


def test_refusals(nb, slurm):
    for option, words in [
        ("partition='none'", "invalid partition"),
        ("partion='main'", "unrecognized option"),
        ("cpus=64", "never start this job, for the reason PartitionConfig"),
    ]:
        said = nb.fail(f"nbddp.notebook_launch(print, cluster=nbddp.SlurmCluster({option}))", "ValueError").error
        assert words in said["evalue"]
    said = nb.fail("nbddp.notebook_launch(print, nprocs=3, cluster=nbddp.SlurmCluster())", "ValueError").error
    assert "Requested node configuration is not available" in said["evalue"]  # each has two GPUs
    said = nb.fail("launch(print, cluster=new_cluster(1, setup='module load none'))", "WorkerError").error
    assert "This set-up line has failed: module load none" in said["evalue"]
    said = nb.fail("nbddp.notebook_launch(print, nprocs=2, cluster=nbddp.SlurmCluster())", "WorkerError").error
    assert "needs 2 GPUs on node1, and torch can use none" in said["evalue"]
    assert slurm.run("squeue", "--noheader", "--states=RUNNING", "--format=%b").replace("/", ":") == "gres:gpu:2"


def test_a_pending_job_is_shown_and_cancelled_by_an_interrupt_or_the_kernels_death(nb, slurm, new_kernel):
    fill_the_cluster(slurm, "main")
    for kernel in (nb, new_kernel(prelude=START)):
        cell = kernel.start("launch(print)")
        page = kernel.wait_for_page(cell, "is pending (Resources). Slurm ")
        job = re.search(r"Slurm job (\d+)", page)[1]
        if kernel is nb:
            nb.interrupt()
            assert nb.finish(cell).error["ename"] == "Interrupted"
        else:
            kernel.process.send_signal(signal.SIGKILL)
        wait_until(lambda job=job: slurm.state(job) == "CANCELLED", 5)


def test_a_killed_kernel_gives_the_allocation_back(nb, slurm, new_kernel):
    doomed = new_kernel(prelude=f"{START}{TRAINING}\n{ENDLESS}")
    _, job = going(doomed, "launch(endless, nprocs=1)")
    doomed.process.send_signal(signal.SIGKILL)
    wait_until(lambda: slurm.state(job) == "CANCELLED" and not nb.fork_servers(), 20)


def test_inside_an_allocation(slurm, new_kernel):
    granted = slurm.run("sbatch", "--parsable", "--nodes=2", "--output=/dev/null", "--wrap=sleep 600")
    wait_until(lambda: slurm.state(granted) == "RUNNING")
    printed = slurm.run("srun", f"--jobid={granted}", "--overlap", "--nodes=1", "--ntasks=1", "env")
    inside = new_kernel(dict(re.findall(r"^(SLURM\w+)=(.*)$", printed, re.MULTILINE)))

    @inside.run
    def _():
        def job():
            return os.environ["SLURM_JOB_ID"], os.uname().nodename

        own, number = nbddp.SlurmCluster(), os.environ["SLURM_JOB_ID"]
        assert nbddp.notebook_launch(job, cluster=own).rank_values == [(number, "node1"), (number, "node2")]
        one = nbddp.SlurmCluster(1)
        assert launch(job, nprocs=1, cluster=one, detach=True).wait().value == (number, "node1")
        own.close()

        def tasks():
            from lightning.fabric.plugins.environments import SLURMEnvironment

            return SLURMEnvironment.detect(), os.environ.get("SLURM_PROCID"), job()

        assert launch(tasks, nprocs=1).value == (False, None, (number, "login"))
        other = nbddp.notebook_launch(job, devices="cpu", cluster=nbddp.SlurmCluster(3)).rank_values
        assert len({node for _, node in other}) == 3 and other[0][0] != number

    inside.close()
    assert slurm.state(granted) == "RUNNING"


def test_before_the_time_limit_it_stops_between_two_steps(nb, slurm):
    nb.run("before = snapshot(model)")
    cell, job = going(nb, "launch(endless, nprocs=1, cluster=new_cluster(1, time=1, margin=25), max_restarts=1)")
    said = nb.finish(cell).error
    assert said["ename"] == "Interrupted" and "saved no checkpoint" in cell.stderr
    assert f"job {job} is about to reach its time limit. Stopped between two iterations" in said["evalue"]
    assert nb.value("same(snapshot(model), nbddp.last_run().weights), same(snapshot(model), before)") == (True, False)
    wait_until(lambda: slurm.state(job) == "CANCELLED")


def test_on_preemption_it_stops_between_two_steps_or_queues_again(nb, slurm):
    cell, job = going(nb, "launch(endless, kwargs=dict(workers=1))")
    urgent = fill_the_cluster(slurm)
    said = nb.finish(cell).error["evalue"]
    assert f"job {job} is being preempted. Stopped between two iterations" in said and "objects are updated" in said
    slurm.run("scancel", urgent)

    cell, job = going(nb, "run = launch(endless, kwargs=dict(saves=True), nprocs=1, max_restarts=1)")
    urgent = fill_the_cluster(slurm)
    nb.wait_for_page(cell, "is pending")
    slurm.run("scancel", urgent)
    assert nb.finish(cell).error is None and f"from the last checkpoint, since Slurm job {job}" in cell.stderr
    start, new_job = nb.value("run.value")
    assert start == 3 and new_job != job


def test_a_cancelled_job_is_named_and_does_not_queue_again(nb, slurm):
    cell, job = going(nb, "launch(endless, nprocs=1, max_restarts=1)")
    slurm.run("scancel", job)
    assert f"Slurm job {job} was cancelled. Stopped between two iterations" in nb.finish(cell).error["evalue"]
    assert "Restart" not in cell.stderr


def test_a_failed_node_is_named(nb, slurm):
    cell, _ = going(nb, "launch(endless)")
    processes = slurm.processes()
    for process in on_node("node2", {*processes, *(each.parent() for each in processes)}):
        with contextlib.suppress(Exception):
            process.kill()
    slurm.run("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    try:
        said = nb.finish(cell).error
        assert said["ename"] == "WorkerError" and re.search("nodes? (has )?failed", said["evalue"])
    finally:
        slurm.run("scontrol", "update", "nodename=node2", "state=resume")


def test_a_job_that_is_killed_for_memory_is_named(nb, slurm):
    hungry = "lambda: (torch.ones(400 << 20), time.sleep(600))"
    said = nb.fail(f"launch({hungry}, nprocs=1, cluster=new_cluster(1, memory='1200M'))", "WorkerError").error
    assert "killed for taking too much memory" in said["evalue"]


def test_a_pending_detached_run_is_followed_and_stopped_from_its_folder(nb, slurm, new_kernel):
    fill_the_cluster(slurm, "main")
    said = nb.run("run = launch(endless, detach=True, run_dir='night')").notes[0]
    job, other = re.search(r"as Slurm job (\d+)", said)[1], new_kernel(prelude=START)
    other.run(f"os.chdir({str(nb.folder)!r})\nrun = nbddp.load_run('night')\nassert run.status == 'running'")
    wait_until(lambda: f"Slurm job {job} is pending" in other.value("str(run._status().hang)"))
    cell = other.fail("launch(print, run_dir='night', resume=True)", "RuntimeError")
    assert f"Slurm job {job} is using" in cell.error["evalue"]
    assert other.value("run.stop().status") == "stopped" == nb.value("run.wait(30).status")
    assert slurm.state(job) == "CANCELLED" and not (nb.folder / "night/.nbddp-job").exists()


def test_a_detached_run_needs_no_kernel_and_queues_again_after_a_preemption(nb, slurm, new_kernel):
    doomed = new_kernel(prelude=f"{START}{TRAINING}\n{ENDLESS}")
    doomed.run(f"os.chdir({str(nb.folder)!r})")
    doomed.run("launch(endless, kwargs=dict(saves=True), nprocs=1, detach=True, run_dir='night', max_restarts=1)")
    doomed.process.send_signal(signal.SIGKILL)
    nb.run("run = nbddp.load_run('night')")
    job = wait_until(lambda: re.search(r"going (\d+)", nb.value("run.output()")), 90)[1]
    wait_until(lambda: f"(job {job})" in nb.value("nbddp._notebook.views.render.text(run._job)"))
    urgent = fill_the_cluster(slurm)
    wait_until(lambda: slurm.state(job) == "PENDING", 60)
    assert nb.value("run.status") == "running"
    slurm.run("scancel", urgent)
    assert nb.value("run.wait(100).value") == (3, job) and nb.value("run.metrics.steps('loss')") == [0, 1, 2, 3]
    nb.run("run.load_into(model=model)")


def test_a_detached_sweep_and_a_cancelled_detached_run(nb, slurm):
    nb.run("run = launch(endless, nprocs=1, detach=True)")
    nb.run("runs = nbddp.sweep(lambda x: 2 * x, {'x': [1, 2, 3]}, devices='cpu', cluster=nodes_2, detach=True)")
    assert nb.value("runs.wait(100).values") == [2, 4, 6]
    job = wait_until(lambda: re.search(r"going (\d+)", nb.value("run.output()")), 60)[1]
    slurm.run("scancel", job)
    assert f"Slurm job {job} was cancelled" in nb.fail("run.wait(60)", "WorkerError").error["evalue"]
