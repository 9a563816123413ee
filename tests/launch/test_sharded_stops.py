"""A `fully_shard` model comes back from a job that was cut short, wherever its ranks were."""

import itertools

import pytest
import torch
from cell_code import cell_text
from kernels import FSDP_ON_CPU
from torch.distributed.tensor import Shard, placement_types

from nbddp._rank.distributed import shards

pytestmark = FSDP_ON_CPU


@cell_text
def SHARDED():
    global job, check
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    alone = copy.deepcopy(model)
    fit(alone, torch.optim.SGD(alone.parameters(), 0.1), 3)

    def job(where, mesh=(2,), dtype=None, raises=False):
        """Rank 0 stands still in the fourth iteration, and the others go on to their next collective."""
        mesh = dist.init_device_mesh(nbddp.device().type, mesh, mesh_dim_names=("copies", "shards")[-len(mesh) :])
        for module in (model.body, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        fit(model, sgd := torch.optim.SGD(model.parameters(), 0.1), 3)

        def stand_still(*_):
            if raises:
                raise ZeroDivisionError
            print("standing", flush=True), time.sleep(600)

        if nbddp.is_main() and where == "between":
            stand_still()
        if nbddp.is_main() and where == "forward":
            model.body.register_forward_pre_hook(stand_still, prepend=True)
        if nbddp.is_main() and where == "before the step":
            sgd.step = stand_still
        fit(model, sgd, 10**9, 3)

    def check():
        assert type(model) is Net
        assert_close(model.state_dict(), alone.state_dict(), atol=1e-5, rtol=1e-4)


def stopped(kernel, code):
    cell = kernel.start(code)
    kernel.wait_for_output(cell, "standing")
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "Interrupted", cell.traceback
    return cell


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "launch(job, 'between')",
        "launch(job, 'forward', (2, 2), torch.float64, nprocs=4)",
        "%%ddp 2 --devices cpu\njob('forward')",
    ],
)
def test_a_forced_stop_keeps_the_training(trainer, code):
    trainer.run(SHARDED)
    assert "interrupted on the spot" in stopped(trainer, code).error["evalue"]
    trainer.run("check()")


def test_so_does_an_error_in_a_cell_unless_the_shards_are_of_different_steps(trainer):
    trainer.run(SHARDED)
    trainer.fail("%%ddp 2 --devices cpu\njob('forward', raises=True)", "ZeroDivisionError")
    trainer.run("check()")
    cell = trainer.fail("%%ddp 2 --devices cpu --fresh\njob('before the step', raises=True)", "ZeroDivisionError")
    assert any("from 3 to 4 optimizer steps" in note for note in cell.notes), cell.notes
    trainer.run("check()")


@pytest.mark.parametrize(("first", "second"), list(itertools.product(range(2), repeat=2)))
def test_uneven_shards_are_put_together_in_order(first, second):
    whole = torch.arange(35.0).view(5, 7)
    parts = [piece for part in whole.chunk(2, first) for piece in part.tensor_split(4, second)]
    grid = torch.arange(8).view(2, 4)
    assert shards._assemble(dict(enumerate(parts)), grid, [Shard(first), Shard(second)]).equal(whole)
    strided = placement_types._StridedShard(second, split_factor=2)
    assert shards._assemble(dict(enumerate(parts)), grid.T, [strided, Shard(first)]).equal(whole)


def test_a_function_may_destroy_the_group_and_shard_on_some_ranks_only(trainer):
    @trainer.run
    def _():
        from torch.distributed.fsdp import fully_shard

        before = snapshot(model)

        def job():
            mesh = dist.DeviceMesh("cpu", [0, 1])
            if nbddp.rank() < 2:
                with torch.no_grad():
                    fully_shard(model, mesh=mesh).head.bias.add_(1)
            dist.destroy_process_group()

        launch(job, nprocs=3)
        assert same(snapshot(model), {**before, "head.bias": before["head.bias"] + 1})


@pytest.mark.gpu(count=2)
def test_shards_on_devices_are_joined(trainer):
    @trainer.run
    def _():
        from torch.distributed.fsdp import fully_shard

        before = snapshot(model)

        def job():
            fully_shard(model, mesh=dist.init_device_mesh(KIND, (2,)))
            model.body.bias.detach().to_local().add_(1)

        nbddp.notebook_launch(job, nprocs=2)
        assert same(snapshot(model), {**before, "body.bias": before["body.bias"] + 1})
