"""What is SSH's own, against real servers. The tests marked `anywhere` and `on_clusters` have the rest."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time

import accelerator
import psutil
import pytest
import stub_driver
from cell_code import cell_text
from kernels import ON_A_CLUSTER, PRELUDE, TRAINING, is_running, runs, wait_until
from local_servers import LocalSsh, on_node

pytestmark = pytest.mark.ssh

START = PRELUDE + LocalSsh.prelude + ON_A_CLUSTER


@cell_text
def GATED():
    global gated

    def gated():
        """It goes on until the first host's home has a file."""
        from tqdm.auto import trange

        net = nbddp.prepare(model)
        start = nbddp.restore({"model": net, "step": 0})["step"]
        for step in trange(start, 10**6, desc="steps"):
            fit(net, opt, 1, step)
            if step == start + 2:
                nbddp.save({"model": net, "step": step + 1})
                print("going", flush=True)
            if step >= start + 2 and nbddp.broadcast(os.path.exists("enough")):
                return start, os.environ.get("SECRET")
            time.sleep(0.05)


@pytest.fixture
def hosts(cluster):
    yield cluster
    (cluster.home("host1") / "enough").unlink(missing_ok=True)


@pytest.fixture
def config(hosts):
    """Writes the ssh config of the notebook's user."""
    yield (hosts.keys / "laptop.conf").write_text
    (hosts.keys / "laptop.conf").unlink(missing_ok=True)


def python_on(hosts, name, *lines):
    """A Python on both hosts, as `~/NAME`, that first runs these lines."""
    for host in ("host1", "host2"):
        path = hosts.home(host) / name
        path.write_text("\n".join(["#!/bin/sh", *lines, f'exec {shlex.quote(sys.executable)} "$@"']))
        path.chmod(0o755)
    return f"~/{name}"


def test_a_host_needs_no_nbddp_and_its_path_and_greeting_stay_text(nb, hosts):
    python = python_on(hosts, "my $(touch ran) 'python'; touch ran", r"printf 'Welcome\377 with no newline'")
    found = nb.value(f"launch(lambda: nbddp.__file__, cluster=new_cluster(2, python={python!r})).rank_values")
    assert all(path.startswith("/home/tester/.cache/nbddp/code-") for path in found)
    assert not (hosts.home("host1") / "ran").exists()
    nb.run(f"new_cluster(2, python={python!r}).close()")


def test_a_python_or_a_torch_that_does_not_fit_and_a_host_that_is_not_there(nb, hosts):
    def complaint(cluster):
        return nb.fail(f"launch(print, cluster={cluster})", "WorkerError").error["evalue"]

    fake = hosts.home("host1") / "other" / "torch-1.2.3.dist-info"
    fake.mkdir(parents=True)
    (fake / "METADATA").write_text("Name: torch\nVersion: 1.2.3\n")
    said = complaint(f"new_cluster(1, python={python_on(hosts, 'old-torch', 'export PYTHONPATH=~/other')!r})")
    assert "host1 has torch 1.2.3 where the notebook has 2." in said and "-m pip install torch==2." in said
    python_on(hosts, "bare", 'set -- -S "$@"')
    said = complaint("new_cluster(1, python='~/bare')")
    assert "has no torch" in said and "lacks cloudpickle, pillow" in said
    (fake.parent / "sitecustomize.py").write_text("import sys\nsys.version_info = (3, 8, 10)")
    said = complaint("new_cluster(1, python='~/old-torch')")
    assert f"has Python 3.8 where the notebook has 3.{sys.version_info.minor}" in said
    assert "/no/python: No such file" in complaint("new_cluster(1, python='/no/python')")
    assert "Connection refused" in complaint("nbddp.SSHCluster('ssh://host1:9')")


def test_the_users_config_holds_and_questions_are_asked_once(new_kernel, hosts, config, tmp_path):
    (tmp_path / "wrong").write_text(f"host1 {(hosts.keys / 'key.pub').read_text()}")
    config(
        "Host far\n HostName host2\n User guarded\n ProxyJump host1\n RemoteCommand tmux\n"
        f"Host new\n HostName host1\n UserKnownHostsFile {tmp_path}/known\n"
        f"Host changed\n HostName host1\n UserKnownHostsFile {tmp_path}/wrong\n"
    )
    kernel = new_kernel(prelude=START)
    kernel.run("on = lambda host: launch(os.uname, nprocs=1, cluster=nbddp.SSHCluster(host, python=sys.executable))")
    assert "nobody to ask" in kernel.fail("on('far')", "WorkerError").error["evalue"]
    cell, prompts = kernel.converse("print(on('far').value.nodename)", "wrong", "sesame")
    assert cell.stdout == "host2\n" and prompts == ["guarded@host2's password: "] * 2
    kernel.run("on('far')\nnbddp.SSHCluster('far', python=sys.executable).close()\non('far')")  # which may not ask

    cell, prompts = kernel.converse("on('new')", "no")
    assert "fingerprint is SHA256:" in cell.stdout and "(yes/no" in prompts[0]
    assert "Host key verification failed" in cell.error["evalue"]
    assert "IDENTIFICATION HAS CHANGED" in kernel.fail("on('changed')", "WorkerError").error["evalue"]


def test_a_silent_connection_ends_the_ranks_and_a_busy_kernel_does_not(trainer, hosts):
    trainer.run(f"{GATED}\nimpatient = new_cluster(2, timeout=6)")
    trainer.run("%%ddp 1 --cluster impatient\nmine = nbddp.rank()")
    trainer.run("__import__('ctypes').PyDLL(None).sleep(8)")  # with the GIL
    assert not trainer.run("%%ddp\nassert mine == nbddp.rank()").notes
    trainer.run("%ddp stop")

    trainer.wait_for_output(cell := trainer.start("launch(gated, cluster=impatient)"), "going")
    ranks = trainer.ranks()
    sessions = on_node("host2", [each for each in hosts.processes() if each.name() == "sshd"])
    for each in sessions:
        each.suspend()
    began = time.monotonic()
    try:
        said = trainer.finish(cell).error["evalue"]
        assert "rank 1, on the node host2," in said and "silent for 6 s" in said and time.monotonic() < began + 30
        wait_until(lambda: not any(map(is_running, ranks)))
    finally:
        for each in sessions:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()
    assert trainer.value("launch(nbddp.rank, cluster=impatient).rank_values") == [0, 1]
    trainer.run("impatient.close()")


def test_a_killed_kernel_leaves_nothing_on_the_hosts(new_kernel, hosts):
    before, doomed = set(hosts.processes()), new_kernel(prelude=f"{START}{TRAINING}\n{GATED}")
    doomed.wait_for_output(doomed.start("launch(gated)"), "going")
    started = [*(set(hosts.processes()) - before), *doomed.descendants()]
    doomed.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, started)))


def test_a_detached_run_lives_on_the_first_host(trainer, hosts, new_kernel, tmp_path):
    doomed = new_kernel({"SECRET": "hush"}, prelude=f"{START}{TRAINING}\n{GATED}")
    doomed.run(f"os.chdir({str(tmp_path)!r})")
    assert "on host1" in doomed.run("run = launch(gated, detach=True, run_dir='later')").notes[0]
    doomed.process.send_signal(signal.SIGKILL)
    (there,) = (hosts.home("host1") / "nbddp-runs").glob("later-*")
    assert b"hush" not in (there / ".nbddp-job/work").read_bytes()

    assert "cluster=nbddp.SSHCluster('host1'" in trainer.fail("nbddp.load_run('later')", "RuntimeError").error["evalue"]
    trainer.run("(run,) = (each for each in nbddp.list_runs(cluster=nodes_2) if each.run_dir.name == 'later')")
    wait_until(lambda: trainer.value("len(run.metrics['loss']) if run.metrics else 0") > 5, 60)
    wait_until(lambda: "steps: 0%" in trainer.value("nbddp._notebook.views.render.text(run._job)"))
    assert not (tmp_path / "later/checkpoints").exists()
    assert trainer.value("run.stop().status") == "stopped" and (tmp_path / "later/checkpoints/last.pt").exists()
    trainer.run("run.load_into(model=model)")
    assert not (there / ".nbddp-job").exists()

    (hosts.home("host1") / "enough").touch()
    trainer.run(f"{GATED}\nrun = launch(gated, detach=True, run_dir='later', resume=True).wait()")
    assert trainer.value("run.value") == (3, None) and len(list(there.parent.glob("later-*"))) == 1

    elsewhere = new_kernel(prelude=START)  # as on another laptop
    (tmp_path / "later").rename(tmp_path / "gone")
    elsewhere.run("(run,) = (each for each in nbddp.list_runs(cluster=nodes_1) if 'later' in each.run_dir.name)")
    assert elsewhere.value("run.status, run.value, len(run.weights)") == ("finished", (3, None), 4)


def test_a_detached_run_whose_process_is_killed_or_cannot_reach_its_hosts(trainer, hosts, config):
    trainer.run(f"{GATED}\nrun = launch(gated, nprocs=1, detach=True)")
    (supervisor,) = (each for each in hosts.processes() if runs("nbddp._supervisor.elsewhere", each))
    supervisor.kill()
    assert "process on host1 ended before it did" in trainer.fail("run.wait(60)", "WorkerError").error["evalue"]

    config("Host alias\n HostName host2\n")
    trainer.run("aliased = nbddp.SSHCluster(['host1', 'alias'], python=sys.executable)")
    said = trainer.fail("launch(gated, cluster=aliased, detach=True)", "WorkerError").error["evalue"]
    assert "Could not resolve hostname alias" in said and "on host1" in said
    trainer.run("nbddp.SSHCluster('alias', python=sys.executable).close()")


def test_a_detached_sweep(nb):
    nb.run("runs = nbddp.sweep(lambda x: 2 * x, {'x': [1, 2, 3]}, devices='cpu', cluster=nodes_2, detach=True)")
    assert nb.value("runs.wait(100).values, nbddp.list_runs(runs.run_dir).values") == ([2, 4, 6], [2, 4, 6])


@pytest.mark.skipif(not accelerator.CAN_SIMULATE, reason="needs the simulated device")
def test_gpus_from_a_notebook_that_has_none_and_the_free_ones_by_each_hosts_nvml(new_kernel, hosts):
    for host in ("host1", "host2"):
        (stub := hosts.home(host) / "stub").mkdir()
        stub_driver.build(stub)
        subprocess.run(["cp", "-r", accelerator.SIMULATED, stub], check=True)
    exports = "export PYTHONPATH=~/stub/simulated LD_LIBRARY_PATH=~/stub STUB_PROCESSES=~/stub STUB_UUID=$(hostname)"
    kernel = new_kernel(prelude=START)
    kernel.run(f"gpus = new_cluster(2, python={python_on(hosts, 'gpu-python', exports)!r})")
    kernel.run("seen = lambda: (nbddp.device().type, os.environ['CUDA_VISIBLE_DEVICES'])")
    kernel.run("on = lambda **more: nbddp.notebook_launch(seen, cluster=gpus, backend='gloo', **more).rank_values")
    assert kernel.value("on()") == [("sim", "0,1")] * 4 and kernel.value("on(devices=[1])") == [("sim", "1")] * 2

    for host, busy in (("host1", "0"), ("host2", "1")):
        (hosts.home(host) / "stub" / busy).write_text(str(os.getpid()))
    free = [f"GPU-{host}-0000-0000-0000-{index:012}" for host, index in (("host1", 1), ("host2", 0))]
    assert [names for _, names in kernel.value("on(devices='free')")] == free
    trials = "nbddp.sweep(lambda x: seen()[1], {'x': [1, 2]}, devices='free', cluster=gpus, backend='gloo').values"
    assert kernel.value(trials) == free
    kernel.wait_for_output(cell := kernel.start("on(devices='free', nprocs=2)"), "host1, GPU 0: process")
    for host, busy in (("host1", "0"), ("host2", "1")):
        (hosts.home(host) / "stub" / busy).unlink()
    assert kernel.finish(cell).error is None
