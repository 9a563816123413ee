import contextlib
import itertools
import os
import pathlib
import subprocess
import tempfile

import accelerator
import live_runs
import local_ray
import local_servers
import pytest
from kernels import ON_A_CLUSTER, PRELUDE, TRAINING, Kernel, is_running

from nbddp._protocol.start_method import uses_exec

# Tests share the cores. OpenMP's threads would spin while they wait for one that has no core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# What a test has put into its modules would go to the ranks of all later tests, and so would its
# `simplefilter("ignore")`. The narrower filters are those of libraries, which stay imported.
FORGET = """
def forget(sys=__import__("sys"), warnings=__import__("warnings")):
    warnings.filters[:] = [each for each in warnings.filters if each[1:4] != (None, Warning, None)]
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and str(vars(module).get("__file__")).startswith({folder!r}):
            del sys.modules[name]
forget()
"""
# Each test's `%reset` collects garbage, which takes 0.4 s unless the libraries' objects are left out.
SETTLE = """
import gc, IPython.display, ipywidgets, torch._dynamo
from nbddp import notebook_launch, prepare
gc.collect(), gc.freeze();
"""
# The same goes for the libraries that earlier tests have imported, such as pandas.
RESET = """%reset -f
%reset -f in
if len(__import__("gc").get_objects()) > 30_000:
    __import__("gc").freeze()
__import__("os").chdir({folder!r})
"""


def pytest_addoption(parser):
    parser.addoption("--cluster", choices=["ray", "slurm", "ssh"], help="run the ranks there (make test-ray and so on)")


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    """What --cluster names, or None. Only Slurm's nodes can see the tests' folders."""
    kind = request.config.getoption("cluster")
    if kind is None:
        yield None
        return
    if not local_ray.has_loopback_alone():
        pytest.skip("Servers are started only in a network namespace with loopback alone, and none could be made")
    servers = {"slurm": local_servers.LocalSlurm, "ssh": local_servers.LocalSsh}
    started = local_ray.LocalRay(hidden=tmp_path_factory.getbasetemp()) if kind == "ray" else servers[kind]()
    with contextlib.closing(started):
        yield started


def pytest_runtest_setup(item):
    if item.get_closest_marker("forked") and uses_exec():
        pytest.skip("the ranks are not forked")
    for mark in item.iter_markers("gpu"):
        if reason := accelerator.why_not(**mark.kwargs):
            pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory, cluster):
    """Starting a kernel and its fork server takes seconds, so tests share one, and replace it after a failure."""
    kernels = {}

    def get(env):
        key = tuple(env.items())
        if key not in kernels or not is_running(kernels[key].process):
            folder = tmp_path_factory.mktemp("kernel")
            kernels[key] = Kernel(folder, {**env, "SIM_STATS_DIR": str(folder / "counters")}, cluster)
            kernels[key].run(PRELUDE + SETTLE)
        return kernels[key]

    yield get
    for kernel in kernels.values():
        if is_running(kernel.process):
            kernel.close()


@pytest.fixture
def device(request):
    """A kernel's variables and first lines, for a test with the mark `gpu`."""
    return (accelerator.ENV, accelerator.PRELUDE) if request.node.get_closest_marker("gpu") else ({}, "")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report


@pytest.fixture
def nb(shared_kernel, device, tmp_path, request):
    """An empty notebook in `tmp_path`, with the usual imports. Nothing may be left over afterwards."""
    kernel = shared_kernel(device[0])
    kernel.run(RESET.format(folder=str(tmp_path)))
    kernel.run(PRELUDE + (kernel.cluster.prelude + ON_A_CLUSTER if kernel.cluster else "") + device[1])
    kernel.folder = tmp_path
    yield kernel
    with contextlib.ExitStack() as unless_clean:
        unless_clean.callback(kernel.close)
        if not request.node.failed:
            kernel.run(f"%ddp stop\n{FORGET.format(folder=str(tmp_path))}")
            kernel.check_clean()
            unless_clean.pop_all()


@pytest.fixture
def trainer(nb):
    """A notebook with a model, an optimizer and a training loop."""
    nb.run(TRAINING)
    return nb


@pytest.fixture
def new_kernel(tmp_path, device, cluster):
    """Starts kernels of the test's own, for what would spoil a shared one."""
    numbers = itertools.count()
    with contextlib.ExitStack() as cleanup:

        def start(env=None, prelude=PRELUDE):
            folder = tmp_path / f"kernel{next(numbers)}"
            kernel = Kernel(folder, {**device[0], "SIM_STATS_DIR": str(folder / "counters"), **(env or {})}, cluster)
            cleanup.callback(kernel.close)
            kernel.run(prelude and prelude + device[1])
            return kernel

        yield start


@pytest.fixture(scope="session")
def loopback_only():
    """The start of a command that runs the rest in a network namespace, for what listens everywhere."""
    prefix = [str(pathlib.Path(__file__).parent.parent / "benchmarks" / "loopback-only")]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, timeout=30)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made here: {trial.stderr}")
    return prefix


@pytest.fixture
def registry(request):
    """The live runs of this test alone. Its `env` is set in `nb`, and is for the test to give to any other kernel."""
    kernel = request.getfixturevalue("nb") if "nb" in request.fixturenames else None
    with contextlib.closing(live_runs.Registry()) as own:
        if kernel is not None:
            kernel.run(f"os.environ.update({own.env})")
        yield own
        if kernel is not None:
            kernel.run("del __import__('os').environ['NBDDP_RUNTIME_DIR']")


@pytest.fixture
def flags(nb):
    """The notebook's `flag(name)` is a path that its ranks see too, also on a cluster."""
    with tempfile.TemporaryDirectory(prefix="flags", dir=nb.cluster.shared if nb.cluster else "/tmp") as folder:
        os.chmod(folder, 0o777 if nb.cluster else 0o700)  # over SSH the ranks are another user's
        nb.run(f"flag = lambda name: os.path.join({folder!r}, name)")
        yield
