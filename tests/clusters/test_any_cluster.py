"""What holds on every kind of cluster, and is different from one machine."""

import os
import re
import subprocess
import sys

import accelerator
import pytest
from kernels import ROOT, run_page, wait_until

pytestmark = pytest.mark.on_clusters


def test_two_nodes_of_two_are_four_ranks(trainer):
    @trainer.run
    def _():
        import re

        def job():
            train(5)
            names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
            return "".join(os.environ[name] for name in names), os.getppid()

        here = nbddp.notebook_launch(job, nprocs=4, devices="cpu", in_place=False)
        there = nbddp.notebook_launch(job, nprocs=2, devices="cpu", cluster=nodes_2)  # noqa: F821
        assert [names for names, _ in there.rank_values] == ["00042", "11042", "20142", "31142"]
        assert same(here.weights, snapshot(model)) and here.metrics == there.metrics
        assert re.search("4 ranks on the CPU of (2 (Ray|Slurm) nodes|host1, host2)", repr(there))
        servers = {server for _, server in there.rank_values}
        assert len(servers) == 2 and servers == {server for _, server in launch(job, nprocs=4).rank_values}


def test_auto_writes_once_on_each_disk(nb):
    @nb.run
    def _():
        import pathlib

        def job(name):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double()
            model(torch.randn(9, 3).double()).sin().sum().backward()
            with open(name, "a") as log:
                log.write("a")
            return model[0].weight.grad, len(pathlib.Path(name).read_text())

        run = nbddp.notebook_launch(job, ["log.txt"], 2, devices="cpu", cluster=nodes_2, auto=True)  # noqa: F821
        assert_close(run.rank_values, [job("alone.txt")] * 4, rtol=1e-8, atol=1e-9)


def test_modules_travel_and_paths_and_secrets_do_not(nb, request):
    if request.config.getoption("cluster") == "slurm":
        pytest.skip("a Slurm job has the notebook's disk and environment")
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


def test_data_goes_to_each_node_once_and_not_again(nb, tmp_path):
    @nb.run
    def _():
        import logging
        import re

        sizes, logger = [], logging.getLogger("nbddp")

        class Count(logging.Handler):
            def emit(self, record):
                sizes.extend(int(size) >> 20 for size in re.findall(r"^sent (\d+) of", record.getMessage()))

        def sent_by(job, **options):
            sizes.clear()
            run = launch(job, **{"nprocs": 4, **options})
            return run, sorted(sizes)

        def look():
            with open("/proc/self/maps") as maps:
                return float(data.sum()), {line.split()[4] for line in maps if "memfd:nbddp" in line}

        def train():
            wide(torch.ones(2048)).sum().backward()
            torch.optim.SGD(wide.parameters(), 0.1).step()

        data, wide = torch.randn(8 << 20), nn.Linear(2048, 4096)  # 32 MiB each
        logger.addHandler(handler := Count()), logger.setLevel(logging.DEBUG)
        try:
            run, sent = sent_by(look)
            assert sent == [32, 32] and len(set.union(*(files for _, files in run.rank_values))) == 2

            before, data[5] = torch.randn(70_001), 7.0  # which shifts the data, and changes its beginning
            run, sent = sent_by(lambda: (before.sum(), look()[0]))
            assert len(sent) == 2 and max(sent) < 8
            assert [float(each[1]) for each in run.rank_values] == [pytest.approx(float(data.sum()), abs=0.5)] * 4

            assert sent_by(train, nprocs=1)[1] == [32]
            run, sent = sent_by(lambda: wide.weight.clone(), nprocs=1)  # the node has trained just these
            assert torch.equal(run.value, wide.weight) and sent[0] < 8
        finally:
            logger.removeHandler(handler), logger.setLevel(logging.INFO)


def test_nothing_listens_while_nodes_are_kept(nb):
    import psutil

    nb.run("launch(print)")
    agents = [each.parent() for each in nb.fork_servers()]
    assert len(agents) >= 2
    for process in (*agents, *(each for each in nb.descendants() if each.name() != "srun")):
        assert not [each for each in process.net_connections("all") if each.status == psutil.CONN_LISTEN]
    assert not any("libtorch" in each.path for agent in agents for each in agent.memory_maps())


def test_a_sweep_uses_both_nodes(nb, flags):
    @nb.run
    def _():
        def trial(index):
            open(flag(f"trial-{index}"), "w").close()
            while not all(os.path.exists(flag(f"trial-{each}")) for each in range(2)):
                time.sleep(0.02)
            return index

        both = dict(devices="cpu", max_parallel=2, cluster=nodes_2)  # noqa: F821
        assert nbddp.sweep(trial, {"index": range(3)}, **both).values == [0, 1, 2]


def test_the_examples_in_the_docs(new_kernel, request):
    """With the guide's line for this kind. Slurm's nodes get the simulated device, since its job asks for GPUs."""
    kind, page = request.config.getoption("cluster"), "docs/clusters.md"
    cluster = re.search(rf"`(nbddp\.{kind}Cluster\(.*?\))`", (ROOT / page).read_text(), re.IGNORECASE)[1]

    def for_these_servers(code):
        code = re.sub(r"(?m)^cluster = .*", f"cluster = {cluster}", code)
        code = code.replace('partition="gpu"', 'partition="main"').replace("~/venv/bin/python", sys.executable)
        return code.replace('["gpu1", "me@gpu2"]', '["host1", "tester@host2"]')

    kernel = new_kernel(accelerator.ENV if kind == "slurm" else {}, prelude="")
    run_page(kernel, page, for_these_servers)
    assert ("on GPUs 0, 1 of 2 Slurm nodes" in kernel.value("repr(run)")) == (kind == "slurm")
    wait_until(lambda: not kernel.ranks())


def test_the_doctor(cluster, request, tmp_path):
    call = {"slurm": "SlurmCluster(2)", "ray": "nbddp.RayCluster(nodes=2)"}.get(
        request.config.getoption("cluster"), f"SSHCluster(['host1', 'host2'], python={sys.executable!r})"
    )
    command = [sys.executable, "-m", "nbddp", "doctor", "--cpu", "--cluster", call]
    done = subprocess.run(
        command, env={**os.environ, **cluster.env}, cwd=tmp_path, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0 and done.stdout.count("ok       node ") == 2, done.stdout + done.stderr
    assert "Right on all ranks" in done.stdout and "nbddp works here" in done.stdout
