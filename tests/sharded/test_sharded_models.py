"""Whole notebooks with sharded models, each against the same training in one process."""

import pathlib
import shutil
import subprocess
import sys

import pytest
import scenarios
from kernels import FSDP_ON_CPU

import nbddp

HERE = pathlib.Path(__file__).parent
SLOW, ANYWHERE = pytest.mark.slow, pytest.mark.anywhere

pytestmark = FSDP_ON_CPU


def run(nb, path):
    nb.run((HERE / "small_lm.py").read_text())
    scenarios.run(nb, path)


@scenarios.each_in(
    HERE / "scenarios",
    from_the_meta_device=[ANYWHERE],
    errors_and_interrupts=[SLOW],
    checkpoints_in_pieces=[SLOW, ANYWHERE],
    one_frozen_base=[SLOW],
    in_other_hands=[SLOW],
    plain_fully_shard=[SLOW],
    with_a_scalar=[SLOW],
    with_transformers=[pytest.mark.frameworks],
)
def test_scenario(nb, path):
    run(nb, path)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("name", ["in_the_notebooks_memory", "plain_fully_shard", "with_a_scalar"])
def test_on_devices(nb, name):
    run(nb, HERE / "scenarios" / f"{name}.py")


@SLOW
def test_pieces_in_a_folder_of_format_2_open_and_resume(nb):
    """Three ranks wrote it, after two steps with the second block frozen, and with no least size for pieces."""
    shutil.copytree(HERE.parent / "data" / "run-format-2", nb.folder / "old")
    nb.run((HERE / "small_lm.py").read_text())
    nb.run("""
        def job(model):
            model.blocks[1].requires_grad_(False)
            state = {"model": (net := nbddp.prepare(model, shard=True)), "opt": (opt := adam(net)), "step": 0}
            steps(net, opt, 3 - nbddp.restore(state)["step"])

        assert torch.load("old/checkpoints/last.pt")["_nbddp"]["format"] == 2
        assert nbddp.load_run("old").weights.keys() == twin.state_dict().keys()
        nbddp.prepare(twin, weights="old").blocks[1].requires_grad_(False)
        (opt := adam(twin)).load_state_dict(nbddp.load_run("old").checkpoints.load()["opt"])
        steps(twin, opt)
        check(launch(job, new_lm(), run_dir="old", resume=True).weights, twin)
        assert not twin.embed.weight.allclose(untrained.embed.weight, atol=0.015)
    """)


@SLOW
def test_the_helpers_shard_under_torchrun(tmp_path, loopback_only):
    script = f"""{(HERE / "small_lm.py").read_text()}
from nbddp._storage import stored_tensors
stored_tensors.LARGE = 1
nbddp.save_weights(twin, "base")
for _ in range(2):
    net = nbddp.prepare(new_lm(meta=True), shard=True, weights="base")
    nbddp.restore(state := {{"model": net, "opt": adam(net)}})
    steps(net, state["opt"]), nbddp.save(state)
nbddp.save_weights(net, "tuned")
"""
    (tmp_path / "train.py").write_text(script)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "train.py",
    ]
    env = ["env", "CUDA_VISIBLE_DEVICES=", "GLOO_SOCKET_IFNAME=lo", "NBDDP_RUN_DIR=run"]
    done = subprocess.run([*loopback_only, *env, *command], cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    from small_lm import adam, check, new_lm, steps

    steps(alone := new_lm(), adam(alone), 2)
    assert len(list(tmp_path.glob("run/checkpoints/shards-*/*.distcp"))) == 2
    for source in ("tuned", "run"):
        check(nbddp.prepare(new_lm(meta=True), weights=tmp_path / source), alone)


@pytest.mark.gpu(simulated=True)
def test_within_the_budgets_of_a_device(nb):
    """Each of two ranks has half of the weights, of their gradients, of AdamW's two moments and of its scratch."""
    nb.run((HERE / "small_lm.py").read_text())
    nb.run("""
        import simdevice
        write_weights(twin := new_lm(256, 10), "base.safetensors")
        model, P = new_lm(256, 10, meta=True), sum(each.nbytes for each in twin.parameters())

        def counted():
            alive = (pid for pid in os.listdir(os.environ["SIM_STATS_DIR"]) if os.path.exists(f"/proc/{pid}"))
            found = [simdevice.stats(int(pid), reset=True) for pid in alive]
            return max(each.peak for each in found) / P, sum(each.to_host for each in found) / P

        def tune(model, **options):
            global opt
            net = nbddp.prepare(model, shard=True, **options)
            steps(net, opt := adam(net), 2)
            return net
    """)
    nb.run("%%ddp 2\nnet = tune(model, weights='base.safetensors')")
    first, _ = nb.value("counted()")
    nb.run("assert opt.state")  # the notebook has it too from now on
    nb.run("%%ddp\ntune(model);")  # the earlier optimizer's state must go before the new one's comes
    peak, to_host = nb.value("counted()")
    assert 2 < first < 2.8 and peak < first + 0.02 and to_host < 0.01, (first, peak, to_host)
    nb.run(
        "%%ddp\nnbddp.save(state := dict(model=net, opt=opt)), nbddp.restore(state), nbddp.save_weights(net, 'out');"
    )
    assert nb.value("counted()")[0] < 2
    nb.run("%ddp stop --discard\ndel opt\ntwin.blocks[1:].requires_grad_(False);")
    nb.run("%%ddp 2\ntune(twin);")  # what did not change is not copied back
    peak, to_host = nb.value("counted()")
    assert peak < 1.4 and to_host < 0.15, (peak, to_host)
