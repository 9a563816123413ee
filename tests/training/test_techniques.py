"""Training code that works under torchrun works unchanged, and its weights come back."""

import pytest
from cell_code import cell_text
from kernels import FSDP_ON_CPU


# `fit` gives any number of ranks the same global batches, so one process in the kernel is the reference.
@cell_text
def REFERENCE():
    global twin
    twin = copy.deepcopy(model)
    fit(twin, torch.optim.Adam(twin.parameters(), lr=0.01), 6)


WAYS = pytest.mark.parametrize("way", ["launch(job);", "%%ddp 2 --devices cpu\njob();"], ids=["launch", "cell"])


@pytest.mark.parametrize("init", ["env://", "tcp://127.0.0.1:23456"])
def test_a_scripts_main_worker(trainer, init):
    cell = trainer.run(f"""
        import argparse
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

        def main_worker(rank, args):
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
            dist.init_process_group("gloo", init_method=args.url, rank=rank, world_size=args.world_size)
            net = DDP(Net())
            opt, sampler = torch.optim.SGD(net.parameters(), lr=0.1), DistributedSampler(TensorDataset(X, Y))
            for epoch in range(2):
                sampler.set_epoch(epoch)
                for x, y in DataLoader(sampler.dataset, 16, sampler=sampler):
                    opt.zero_grad(), F.mse_loss(net(x), y).backward(), opt.step()
            dist.destroy_process_group()
            return snapshot(net.module), x

        run = nbddp.spawn(main_worker, args=(argparse.Namespace(url={init!r}, world_size=2),), nprocs=2, devices="cpu")
        (first, x0), (second, x1) = run.rank_values
        assert same(first, second) and same(first, run.weights) and not torch.equal(x0, x1)
    """)
    assert cell.stderr == ""


SHARDED = {
    "fsdp": """
        from torch.distributed.fsdp import fully_shard
        if not hasattr(model, "reshard"):
            fully_shard(model.body), fully_shard(model)
        net, opt = model, torch.optim.Adam(model.parameters(), lr=0.01)""",
    "zero": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        net = nbddp.prepare(model)
        opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)""",
}


@pytest.mark.parametrize("kind", [pytest.param("fsdp", marks=FSDP_ON_CPU), "zero"])
@WAYS
@pytest.mark.slow
def test_sharded_training_comes_back_whole_and_resumes(trainer, kind, way):
    trainer.run(REFERENCE)
    trainer.run(f"""
    def job(until=6):{SHARDED[kind]}
        start = nbddp.restore(dict(model=net, opt=opt, step=0))["step"]
        for step, _ in zip(range(start, until), nbddp.loader(X, 2)):
            fit(net, opt, 1, step)
        nbddp.save(dict(model=net, opt=opt, step=until))
    """)
    first = trainer.run("launch(job, 3, nprocs=4, in_place=False, run_dir='a');")
    second = trainer.run(
        way.replace("job)", "job, run_dir='a', resume=True)").replace("cpu", "cpu --run-dir a --resume")
    )
    assert first.notes == [] and len(second.notes) == 1 and "4 ranks" in second.notes[0], second.notes

    @trainer.run
    def _():
        for weights in (snapshot(model), nbddp.last_run().weights, torch.load("a/checkpoints/last.pt")["model"]):
            assert_close(weights, snapshot(twin))
        assert type(model) is Net

    if "%%ddp" in way:
        assert trainer.run("%%ddp\njob(6)\njob(7)").notes == []
        trainer.run("assert same(snapshot(model), torch.load('a/checkpoints/last.pt')['model'])")
        assert "older" not in trainer.run("%ddp stop").stdout


@WAYS
@pytest.mark.slow
def test_a_grad_scaler_accumulation_and_compilation(trainer, way):
    trainer.run(REFERENCE)

    @trainer.run
    def _():
        global job, scaler
        import contextlib

        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)

        def job():
            net = nbddp.prepare(model)
            compiled = torch.compile(net, backend="aot_eager")
            for step in range(6):
                x, y = (each[step * 16 : step * 16 + 16][nbddp.rank() :: 2] for each in (X, Y))
                for half in range(2):
                    with contextlib.nullcontext() if half else net.no_sync():
                        with torch.autocast("cpu", torch.float16):
                            loss = F.mse_loss(compiled(x[half::2]), y[half::2]) / 2
                        scaler.scale(loss).backward()
                scaler.step(opt), scaler.update(), opt.zero_grad()
            assert same(*nbddp.gather(snapshot(model)))

    assert trainer.run(way).notes == []
    trainer.run("assert scaler.get_scale() == 32\nassert_close(snapshot(model), snapshot(twin), atol=2e-3, rtol=0)")


def test_what_only_another_rank_trained_is_named(trainer):
    (note,) = trainer.run(
        "launch(lambda: torch.optim.SGD([model.body, model.head][nbddp.rank()].parameters()).step());"
    ).notes
    assert "Only other ranks trained model.head.bias, model.head.weight" in note
