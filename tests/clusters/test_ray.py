"""What is Ray's own. The tests marked `anywhere` and `on_clusters` have the rest."""

import pathlib
import signal

import pytest
from kernels import ON_A_CLUSTER, PRELUDE, wait_until
from local_ray import LocalRay
from resumable import JOB

pytestmark = pytest.mark.ray

ON_RAY = LocalRay.prelude + ON_A_CLUSTER
FREE = "__import__('ray').available_resources().get('CPU')"


@pytest.fixture
def ray(cluster):
    return cluster


def test_another_torch_on_the_nodes_is_named_and_the_users_connection_is_used(new_kernel, ray):
    fake = pathlib.Path(ray.env["HOME"], "other", "torch-1.2.3.dist-info")
    fake.mkdir(parents=True)
    (fake / "METADATA").write_text("Name: torch\nVersion: 1.2.3\n")
    kernel = new_kernel(prelude=PRELUDE + ON_RAY)
    kernel.run(f"import ray\nray.init(runtime_env=dict(env_vars=dict(PYTHONPATH={str(fake.parent)!r})))")
    assert "has torch 1.2.3 where the notebook has 2." in kernel.fail("launch(print)", "WorkerError").error["evalue"]

    @kernel.run
    def _():
        for _ in range(2):
            ray.shutdown(), ray.init()
            job = ray.get_runtime_context().get_job_id()
            assert launch(nbddp.rank).rank_values == [0, 1]
        nodes_2.close()  # noqa: F821
        assert ray.is_initialized() and ray.get_runtime_context().get_job_id() == job


def test_an_unreachable_address_and_bad_arguments(new_kernel):
    kernel = new_kernel()
    said = kernel.fail("launch(print, cluster=nbddp.RayCluster('127.0.0.1:9'))", "ConnectionError").error["evalue"]
    assert "127.0.0.1:9" in said and "ray status" in said
    kernel.fail("launch(print, cluster='127.0.0.1:6379')", "TypeError")
    kernel.fail("nbddp.RayCluster(nodes=0)", "ValueError")
    assert "no 'typo'" in kernel.finish(kernel.start("%%ddp 1 --cluster typo\npass")).stderr


def test_too_few_gpus(nb, ray):
    """The node only says that it has GPUs, and no rank starts there."""
    node = ray.add_node(num_cpus=0, num_gpus=2)
    try:
        for nprocs, cluster in ((3, "nodes_1"), (1, "nodes_2")):
            cell = nb.fail(f"nbddp.notebook_launch(print, nprocs={nprocs}, cluster={cluster})", "ValueError")
            assert f"needs {nprocs} GPU" in cell.error["evalue"] and "never" in cell.error["evalue"]
        nb.run("import ray\ntaken = ray.util.placement_group([{'GPU': 1}])\nassert taken.wait(30)")
        cell = nb.start("nbddp.notebook_launch(print, cluster=nodes_1)")
        nb.wait_for_page(cell, "Waiting for 2 GPUs on one node")
        nb.interrupt()
        assert nb.finish(cell).error["ename"] == "Interrupted"
        nb.run("ray.util.remove_placement_group(taken)")
        wait_until(
            lambda: nb.value("{each['state'] for each in ray.util.placement_group_table().values()}") == {"REMOVED"}
        )
    finally:
        ray.kill_node(node)


def test_a_node_dies_and_the_run_goes_on_on_a_replacement(trainer, ray):
    trainer.run(JOB)

    @trainer.run
    def _():
        global pause, ray, whole
        import ray

        def pause(step):
            if step == 7 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                print("paused", flush=True)
                dist.barrier() if nbddp.rank() < 3 else time.sleep(600)

        whole = launch(job, nprocs=4, seed=1, run_dir="whole")  # noqa: F821

    for restarts in (0, 1):
        nodes = trainer.value(
            "[each['NodeID'] for each in ray.nodes() if each['Alive'] and 'CPU' in each['Resources']]"
        )
        cell = trainer.start(
            f"run = launch(job, nprocs=4, seed=1, kwargs=dict(hook=pause), run_dir='{restarts}', "
            f"max_restarts={restarts})"
        )
        trainer.wait_for_output(cell, "paused")
        ray.kill_node(nodes[restarts])
        if restarts:
            trainer.wait_for_page(cell, "Waiting for 2 CPUs on each of 2 nodes")
        else:
            said = trainer.finish(cell).error
            assert said["ename"] == "WorkerError" and nodes[0][:8] in said["evalue"] and "node died" in said["evalue"]
        ray.add_node()
    assert trainer.finish(cell).error is None and nodes[1][:8] in cell.notes[0]
    trainer.run("equal(run, whole)")


def test_a_kernel_that_dies_frees_the_cluster(nb, new_kernel):
    nb.run("launch(print)\nnodes_2.close()")
    wait_until(lambda: nb.value(FREE) == 12)
    doomed = new_kernel(prelude=PRELUDE + ON_RAY)
    doomed.wait_for_output(doomed.start("launch(lambda: (print('going'), time.sleep(600)))"), "going")
    wait_until(lambda: nb.value(FREE) == 10)
    doomed.process.send_signal(signal.SIGKILL)
    wait_until(lambda: nb.value(FREE) == 12 and not nb.fork_servers(), 60)


def test_an_equal_cluster_keeps_the_ranks_and_another_address_is_not_ignored(nb):
    nb.run("%%ddp 2\nmine = nbddp.rank()")
    nb.run("again = nbddp.RayCluster(nodes=2)")
    assert not nb.run("%%ddp 1 --cluster again\nassert mine == nbddp.rank()").notes
    other = "nbddp.notebook_launch(int, devices='cpu', cluster=nbddp.RayCluster('127.0.0.1:9'))"
    assert "one cluster at a time" in nb.fail(other, "RuntimeError").error["evalue"]
    nb.run("%ddp stop")
    assert "127.0.0.1:9" in nb.fail(other, "ConnectionError").error["evalue"]

    @nb.run
    def _():
        import ray

        job, port = ray.get_runtime_context().get_job_id(), ray.get_runtime_context().gcs_address.rpartition(":")[2]
        nbddp.notebook_launch(int, devices="cpu", cluster=nbddp.RayCluster(f"localhost:{port}"))
        assert ray.get_runtime_context().get_job_id() != job  # another address is another connection
