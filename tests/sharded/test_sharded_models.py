"""Whole notebooks with sharded models, each against the same training in one process."""

import pathlib

import pytest
import scenarios
from kernels import FSDP_ON_CPU

HERE = pathlib.Path(__file__).parent
SLOW, ANYWHERE = pytest.mark.slow, pytest.mark.anywhere

pytestmark = FSDP_ON_CPU


def run(nb, path):
    pytest.importorskip("safetensors")
    nb.run((HERE / "small_lm.py").read_text())
    scenarios.run(nb, path)


@scenarios.each_in(
    HERE / "scenarios",
    from_the_meta_device=[ANYWHERE],
    errors_and_interrupts=[SLOW],
    checkpoints_in_pieces=[SLOW, ANYWHERE],
    one_frozen_base=[SLOW],
    plain_fully_shard=[SLOW],
    with_transformers=[pytest.mark.frameworks],
)
def test_scenario(nb, path):
    run(nb, path)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("name", ["in_the_notebooks_memory", "plain_fully_shard"])
def test_on_devices(nb, name):
    run(nb, HERE / "scenarios" / f"{name}.py")


@pytest.mark.gpu(simulated=True)
def test_within_the_budgets_of_a_device(nb):
    """Each of two ranks has half of the weights, of their gradients, of AdamW's two moments and of its scratch."""
    nb.run((HERE / "small_lm.py").read_text())
    nb.run("""
        import simdevice
        write_weights(twin := new_lm(256, 10), "base.safetensors")
        model, P = new_lm(256, 10, meta=True), sum(each.nbytes for each in twin.parameters())

        def counted():
            found = [simdevice.stats(int(pid), reset=True) for pid in os.listdir(os.environ["SIM_STATS_DIR"])]
            return max(each.peak for each in found) / P, sum(each.to_host for each in found) / P

        def tune(model, **options):
            global opt
            net = nbddp.prepare(model, shard=True, **options)
            steps(net, opt := adam(net), 2)
            return net
    """)
    nb.run("%%ddp 2\nnet = tune(model, weights='base.safetensors')")
    first, _ = nb.value("counted()")
    nb.run("%%ddp\ntune(model);")  # the earlier optimizer's state must go before the new one's comes
    peak, to_host = nb.value("counted()")
    assert 2 < first < 2.8 and peak < first + 0.02 and to_host < 0.01, (first, peak, to_host)
    nb.run(
        "%%ddp\nnbddp.save(state := dict(model=net, opt=opt)), nbddp.restore(state), nbddp.save_weights(net, 'out');"
    )
    assert nb.value("counted()")[0] < 2
    nb.run("%ddp stop --discard\ntwin.blocks[1:].requires_grad_(False), counted();")
    nb.run("%%ddp 2\ntune(twin);")  # what did not change is not copied back
    peak, to_host = nb.value("counted()")
    assert peak < 1.4 and to_host < 0.15, (peak, to_host)
