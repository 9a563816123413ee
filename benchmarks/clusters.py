"""Launches over Slurm and SSH, beside submitit, torchrunx and `ssh host cat`, against the tests' real servers."""

import os
import pathlib
import subprocess
import sys

from kernel import COMMON, Kernel, compare, main, misses, report, verdict

WITH_CLUSTER = pathlib.Path(__file__).parent.parent / "tests/support/servers/with-cluster"
SIZE = 512 << 20

NBDDP = """
import nbddp, sys
cluster = {}
def train(): step(nbddp.prepare(model))
"""
LAUNCH = "run = nbddp.notebook_launch(train, nprocs=1, devices='cpu', cluster=cluster)"

# Its jobs return a value through the disk, which it looks at once a second unless it is told otherwise.
SUBMITIT = """
import submitit, time
def train():
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    step(torch.nn.parallel.DistributedDataParallel(model))
    return model.state_dict()
executor = submitit.SlurmExecutor("/run/submitit")
executor.update_parameters(nodes=2, ntasks_per_node=1, partition="main")
def fit():
    tasks = [job.task(rank) for job in [executor.submit(train)] for rank in range(2)]
    while not all(each.paths.result_pickle.exists() for each in tasks):
        time.sleep(0.01)
    model.load_state_dict(tasks[0].result())
"""

# It takes these hosts for local ones, since their addresses are on loopback, and so saves itself the logins.
TORCHRUNX = """
import torchrunx
def train():
    step(torch.nn.parallel.DistributedDataParallel(model))
    return model.state_dict()
def fit():
    launcher = torchrunx.Launcher(
        hostnames=["host1", "host2"], workers_per_host=1, backend="gloo",
        extra_env_vars={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )
    model.load_state_dict(launcher.run(train).rank(0))
"""

TENSORS = f"""
import subprocess, time
def timed(action):
    began = time.perf_counter()
    action()
    print(time.perf_counter() - began)
def fresh():
    global data
    data = torch.empty({SIZE // 8}, dtype=torch.int64).random_()
def launch(fn): return nbddp.notebook_launch(fn, devices="cpu", cluster=one, display="none").value
one = nbddp.SSHCluster("host1", python=sys.executable)
"""
SSH_CAT = "subprocess.run(['ssh', '-S', '/run/master', 'host1', {!r}], stdin={}, stdout=subprocess.DEVNULL, check=True)"


def beside(kind: str, part: str) -> bool:
    """Run a part again beside the servers, unless this process already is."""
    if os.uname().nodename == {"slurm": "login", "ssh": "laptop"}[kind]:
        return True
    if subprocess.run([WITH_CLUSTER, kind, sys.executable, __file__, part], check=False).returncode:
        misses.append(part)
    return False


def slurm_launch() -> None:
    if not beside("slurm", "slurm_launch"):
        return
    os.makedirs(home := "/run/home")
    os.environ["HOME"] = home
    with Kernel(COMMON + NBDDP.format("nbddp.SlurmCluster(2)")) as ours, Kernel(COMMON + SUBMITIT) as peer:
        report("nbddp, the first launch", f"{ours.run(LAUNCH):9.2f} s")
        contenders = {"nbddp": lambda: ours.run(LAUNCH), "submitit": lambda: peer.run("fit()")}
        own, theirs = compare("One rank on each of two Slurm nodes", contenders, 5, pause=1)
    verdict("nbddp / submitit", own / theirs, 0.25)


def ssh_launch() -> None:
    if not beside("ssh", "ssh_launch"):
        return
    cluster = "nbddp.SSHCluster(['host1', 'host2'], python=sys.executable)"
    with Kernel(COMMON + NBDDP.format(cluster)) as ours, Kernel(COMMON + TORCHRUNX) as peer:
        report("nbddp, the first launch", f"{ours.run(LAUNCH):9.2f} s")
        contenders = {"nbddp": lambda: ours.run(LAUNCH), "torchrunx": lambda: peer.run("fit()")}
        own, theirs = compare("One rank on each of two SSH hosts", contenders, 5, pause=1)
    verdict("nbddp / torchrunx", own / theirs, 0.25)


def ssh_tensor() -> None:
    if not beside("ssh", "ssh_tensor"):
        return
    subprocess.run(["ssh", "-fNM", "-S", "/run/master", "host1"], check=True)  # so that no login is timed
    pathlib.Path("/run/bytes").write_bytes(os.urandom(SIZE))
    with Kernel(COMMON + NBDDP.format(None) + TENSORS) as kernel:
        made = f"torch.ones({SIZE // 8}, dtype=torch.int64)"
        cells = {
            "nbddp, to the host": "fresh(); timed(lambda: launch(lambda: int(data[-1])))",
            "ssh host cat, to the host": f"timed(lambda: {SSH_CAT.format('cat >/dev/null', 'open(BYTES)')})",
            "nbddp, from the host": f"timed(lambda: launch(lambda: {made}))",
            "ssh host cat, from the host": f"timed(lambda: {SSH_CAT.format('cat /run/bytes', None)})",
            "nbddp, the same tensor again": "timed(lambda: launch(lambda: int(data[-1])))",
        }
        kernel.run("BYTES = '/run/bytes'")
        contenders = {name: lambda cell=cell: kernel.number(cell) for name, cell in cells.items()}
        up, floor_up, down, floor_down, _ = compare(
            f"A launch with a tensor of {SIZE >> 20} MiB", contenders, 5, pause=1
        )
    verdict("speed to the host, of ssh's", floor_up / up, 0.8, at_least=True)
    verdict("speed from the host, of ssh's", floor_down / down, 0.8, at_least=True)


if __name__ == "__main__":
    main(slurm_launch, ssh_launch, ssh_tensor)
