"""With a CUDA build of torch and a stub driver: neither the fork server nor the kernel's side starts the driver."""

import os
import subprocess

import pytest
import torch
from kernels import ROOT, TRAINING, wait_until

pytestmark = pytest.mark.cuda_build


@pytest.fixture
def stub(tmp_path):
    assert torch.version.cuda, "this needs a CUDA build of torch: make test-cuda-build"
    source = ROOT / "tests" / "support" / "stub_driver.c"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name, source]
        subprocess.run(command, check=True, timeout=60)
    log = tmp_path / "started"
    log.touch()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "STUB_DRIVER_LOG": str(log)}, lambda: set(map(int, log.read_text().split()))


@pytest.mark.parametrize("nvml", [{}, {"STUB_NVML_FAILS": "1"}], ids=["nvml", "no nvml"])
def test_the_driver_is_never_started(new_kernel, stub, nvml):
    env, starters = stub
    kernel = new_kernel({**env, **nvml})
    kernel.run(TRAINING)
    spares = wait_until(lambda: set(kernel.descendants(spares=True)) - set(kernel.descendants()), 60)
    wait_until(lambda: all(each.status() == "sleeping" for each in spares))
    assert not starters()
    assert "only 2 GPUs are visible" in kernel.fail("nbddp.notebook_launch(train, nprocs=3)", "ValueError").traceback

    @kernel.run
    def _():
        global run
        run = launch(lambda: (train(), model)[1], deterministic=True)
        assert run.value is model and same(run.weights, snapshot(model)) and run.metrics["loss"]

    kernel.fail("launch(lambda: 1 / 0)", "ZeroDivisionError")

    # The default is the GPUs. The ranks do start the driver, and the stub takes them no further.
    before = starters()
    assert "rank" in kernel.finish(kernel.start("nbddp.notebook_launch(train)")).traceback
    assert "2 ranks on GPUs 0, 1" in kernel.value("repr(nbddp.last_run())") and starters() > before

    (server,) = kernel.fork_servers()
    assert not starters() & {server.pid, kernel.process.pid}
    kernel.check_clean()

    # The stub does see a start that torch itself would not admit to.
    kernel.run("torch.cuda.is_available(); assert not torch.cuda.is_initialized()")
    assert kernel.process.pid in starters()
    kernel.run("launch(train)")


def test_a_library_that_starts_the_driver_is_not_preloaded(new_kernel, stub, tmp_path):
    env, starters = stub
    packages = tmp_path / "site-packages"
    (packages / "__pycache__").mkdir(parents=True)  # made later, it would look like an installation
    (packages / "peft.py").write_text("import torch\ntorch.cuda.is_available()")
    kernel = new_kernel({**env, "PYTHONPATH": str(packages)})
    kernel.run("def job(): return ('peft' in sys.modules, __import__('peft'))[0]\nlaunch(job)")
    wait_until(
        lambda: len(starters()) >= 3 and not kernel.descendants()
    )  # two ranks, and the fork server, which then ends
    assert kernel.value("launch(job).value") is False and kernel.fork_servers()[0].pid not in starters()


def test_the_ranks_get_the_visible_gpus_and_nccls_workarounds(new_kernel, stub):
    """The stub takes a rank no further than its first call to the driver, so this reads what they are told."""
    kernel = new_kernel({**stub[0], "STUB_GPU_NAME": "GeForce RTX 4090", "STUB_DRIVER_VERSION": "535.1"})

    @kernel.run
    def _():
        global start, told
        from nbddp._supervisor import start

        told, make = [], start._setup
        start._setup = lambda *arguments: told.append(make(*arguments)) or told[-1]

    notes = kernel.finish(kernel.start("%%ddp\npass")).notes
    assert any("RTX 40" in note for note in notes)
    kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = '1'")
    kernel.finish(kernel.start("%%ddp\npass"))
    seen = kernel.value(
        "[(each.gpu, each.env['CUDA_VISIBLE_DEVICES'], each.env.get('NCCL_P2P_DISABLE')) for each in told]"
    )
    assert seen == [(0, "0,1", "1"), (1, "0,1", "1"), (0, "1", None)]
