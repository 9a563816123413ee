"""What is different on a cluster. The tests marked `anywhere` show what is not."""

import pathlib
import signal

import pytest
from kernels import ON_RAY, PRELUDE, wait_until
from resumable import JOB
from test_examples import run_page

pytestmark = pytest.mark.ray

FREE = "__import__('ray').available_resources().get('CPU')"


def test_two_nodes_of_two_are_four_ranks(trainer):
    @trainer.run
    def _():
        def job():
            train(5)
            names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
            return "".join(os.environ[name] for name in names), os.getppid()

        here = nbddp.notebook_launch(job, nprocs=4, devices="cpu", in_place=False)
        there = nbddp.notebook_launch(job, nprocs=2, cluster=nodes_2)  # noqa: F821
        assert [names for names, _ in there.rank_values] == ["00042", "11042", "20142", "31142"]
        assert same(here.weights, snapshot(model)) and here.metrics == there.metrics and "2 Ray nodes" in repr(there)
        servers = {server for _, server in there.rank_values}
        assert len(servers) == 2 and servers == {server for _, server in launch(job, nprocs=4).rank_values}


def test_modules_travel_and_paths_and_secrets_do_not(nb):
    files = {
        "config.py": "LR = 1",
        "mine/__init__.py": "from . import core",
        "mine/core.py": "import config\ndef rate(): return config.LR\ndef fail(): raise KeyError('in core')",
        "mine/later/deep.py": "from unimported import VALUE",
        "unimported.py": "VALUE = 7",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (nb.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (nb.folder / name).write_text(text)

    @nb.run
    def _():
        global config, job, mine
        import importlib.util
        import inspect

        import config
        import mine

        config.LR, os.environ["SECRET"], folder = 2, "hush", os.getcwd()
        sys.path.append(folder)

        def job():
            from mine.later import deep

            assert not os.path.exists(folder) and folder not in sys.path
            assert importlib.util.find_spec("unrelated") is None
            assert "def rate" in inspect.getsource(mine.core.rate)
            return mine.core.rate(), deep.VALUE, os.environ.get("SECRET"), os.environ.get("GIVEN")

        assert launch(job, env={"GIVEN": "yes"}).rank_values == [(2, 7, None, "yes")] * 2

    assert "raise KeyError('in core')" in nb.fail("launch(mine.core.fail)", "KeyError").traceback
    nb.run("%%ddp 2\nassert job() == (2, 7, None, None)")
    nb.run("config.LR, os.environ['SECRET'] = 3, 'another'")
    nb.run("%%ddp\nassert job() == (3, 7, None, None) and 'PATH' in os.environ")
    nb.run(
        "del os.environ['SECRET'], sys.path[-1], sys.modules['config'], sys.modules['mine'], sys.modules['mine.core']"
    )


def test_the_payload_is_stored_once_and_is_on_each_node_once(nb):
    @nb.run
    def _():
        import pickle

        import ray

        data, puts, put = torch.arange(1 << 22), [], ray.put

        def job():
            with open("/proc/self/maps") as maps:
                return int(data[-1]), {line.split()[4] for line in maps if "memfd:nbddp" in line}

        ray.put = lambda value: puts.append(len(pickle.dumps(value, 5))) or put(value)
        run = launch(job, nprocs=4)
        ray.put = put
        assert len(puts) == 1 and puts[0] > data.nbytes and {last for last, _ in run.rank_values} == {(1 << 22) - 1}
        assert len(set.union(*(files for _, files in run.rank_values))) == 2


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

        whole = launch(job, nprocs=4, seed=1, run_dir="whole")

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


def test_the_example_in_the_docs(new_kernel):
    run_page(new_kernel(prelude=""), "docs/clusters.md")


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
