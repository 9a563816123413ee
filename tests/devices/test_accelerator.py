"""Launches and cells on the accelerator. With one GPU, two ranks share it over gloo."""

import re

import pytest
from kernels import TRAINING
from resumable import JOB

pytestmark = pytest.mark.gpu

LAYOUTS = [[0], [0, 0], pytest.param([0, 1], marks=pytest.mark.gpu(count=2))]


@pytest.fixture(params=LAYOUTS, ids=str)
def gpus(trainer, request):
    trainer.run(f"GPUS = {request.param}\non_gpus = lambda fn, *args: launch(fn, *args, nprocs=None, devices=GPUS)")
    return trainer


def test_each_rank_has_its_device_and_backend(gpus):
    @gpus.run
    def _():
        def job():
            assert torch.ones(1, device=KIND).device == nbddp.device()
            gathered = nbddp.gather(torch.ones(1, device=KIND), cat=True)
            assert gathered.device == nbddp.device() and nbddp.mean(gathered[0]).item() == 1
            batch = next(iter(nbddp.loader([{"x": torch.ones(1)}] * 4, 1)))
            return batch["x"].device.index, dist.get_backend()

        backend = dist.Backend.default_device_backend_map[KIND] if len(set(GPUS)) == len(GPUS) else "gloo"  # noqa: F821
        assert on_gpus(job).rank_values == [(index, backend) for index in GPUS]  # noqa: F821


def test_a_model_on_a_gpu_arrives_on_each_ranks_own_and_stays_where_it_was(gpus):
    @gpus.run
    def _():
        home = torch.device(KIND, GPUS[-1])  # noqa: F821
        model = nn.Sequential(nn.LayerNorm(6), model).to(home)  # noqa: F823
        model.register_buffer("count", torch.zeros((), device=home))
        opt = torch.optim.Adam(model.parameters(), 0.01)
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 4)
        weight = model[0].weight

        def job(start):
            assert model[0].weight.device == nbddp.device() == home
            train(2, start)
            model.count = model.count + 1
            return model[0].weight * 2

        on_gpus(job, 0)  # noqa: F821
        run = on_gpus(job, 2)  # noqa: F821
        assert model[0].weight is weight and model.count == 2
        assert {model.count.device, weight.device, weight.grad.device, opt.state[weight]["exp_avg"].device} == {home}
        assert opt.state[weight]["step"].is_cpu and run.value.is_cpu and run.weights["0.weight"].is_cpu
        assert_close(list(model.parameters()), list(alone.parameters()), atol=1e-4, rtol=1e-3)
        fit(model, opt, 1)
        launch(train)  # on the CPU
        assert weight.device == opt.state[weight]["exp_avg"].device == home


def test_a_model_on_the_cpu_finds_adams_state_on_the_gpu_in_a_second_launch(gpus):
    @gpus.run
    def _():
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 4)
        on_gpus(train, 2)  # noqa: F821
        run = on_gpus(train, 2, 2)  # noqa: F821
        assert all(each.is_cpu for each in (model.head.bias, *opt.state[model.head.bias].values()))
        assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)
        assert len(run.metrics["loss"]) == 2


def test_sync_batchnorm_is_undone(gpus):
    @gpus.run
    def _():
        model = nn.Sequential(nn.BatchNorm1d(6), model)  # noqa: F823

        def job():
            fit(nbddp.prepare(model, sync_batchnorm=True), opt, 1)
            return type(model[0])

        assert on_gpus(job).value is nn.SyncBatchNorm and type(model[0]) is nn.BatchNorm1d  # noqa: F821
        assert_close(model[0].running_mean, 0.1 * X[:16].mean(0))


def test_a_failure_beside_a_collective(gpus):
    gpus.fail("on_gpus(lambda: (train(), dist.barrier() if nbddp.rank() else 1 / 0))", "ZeroDivisionError")
    gpus.run("assert nbddp.last_run().weights and on_gpus(train).status == 'finished'")


def test_the_kernel_stays_off_the_gpu(new_kernel):
    kernel = new_kernel()
    kernel.run(TRAINING)

    @kernel.run
    def _():
        run = nbddp.notebook_launch(lambda: (train(), torch.ones(9, device=KIND))[1])
        assert run.value.is_cpu and not gpu.is_initialized()


@pytest.mark.gpu(count=2)
def test_a_model_spread_over_gpus_is_refused(trainer):
    cell = trainer.fail("model.body.to(0), model.head.to(1), nbddp.notebook_launch(train)", "ValueError")
    assert re.search(r"spread over \w+:0, \w+:1", cell.error["evalue"])


def test_a_tensor_cached_on_the_gpu_goes_back_to_it_and_data_may_be_there(gpus):
    @gpus.run
    def _():
        def job():
            nbddp.prepare(model)
            model.mask = getattr(model, "mask", torch.ones(1, device=KIND))
            return not model.mask.is_cpu and next(iter(nbddp.loader(X.to(KIND), 2))).device == nbddp.device()

        assert on_gpus(job).value and model.mask.is_cpu and on_gpus(job).value  # noqa: F821


def test_cells_keep_the_model_on_the_gpus_and_recover(gpus):
    magic = f"%%ddp --devices {','.join(map(str, gpus.value('GPUS')))}\n"
    gpus.run("alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 4)")
    gpus.run(f"{magic}net = nbddp.prepare(model)\nfit(net, opt, 2)")
    gpus.fail(f"{magic}dist.barrier() if nbddp.rank() else tpyo", "NameError")
    gpus.run(f"{magic}assert not model.head.bias.is_cpu\nfit(net, opt, 2, 2)")
    gpus.run("assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)")
    assert "GPU memory" in gpus.run("launch(int)").notes[0]


def test_out_of_memory_names_who_holds_it(new_kernel):
    nb = new_kernel({"SIM_MEMORY": str(2 << 30)})
    nb.run("held = torch.empty(1 << 28, device=KIND)")
    cell = nb.fail(
        "launch(lambda: torch.empty(1 << (29 if KIND == 'sim' else 40), device=KIND), nprocs=1, devices=[0])",
        "OutOfMemoryError",
    )
    assert "GiB  this notebook's kernel" in cell.traceback


def test_a_ranks_row_has_gpu_memory_and_load(nb):
    cell = nb.run("launch(lambda: (torch.ones(1 << 24, device=KIND), time.sleep(1))[1], nprocs=1, devices=[0]);")
    assert any("64 MiB on the GPU" in page or "on the GPU, " in page for page in cell.pages)
    assert any("% load" in page for page in cell.pages) == (nb.value("KIND") == "cuda")


@pytest.mark.gpu(count=2)
def test_uneven_data_and_a_stop_in_a_stuck_collective_over_nccl(trainer):
    assert "uneven" in trainer.fail("launch(lambda: train(3 + nbddp.rank()), devices=[0, 1])", "WorkerError").traceback
    trainer.run("def job():\n    train(3), print('going'), time.sleep(600) if nbddp.rank() else train()")
    cell = trainer.start("launch(job, devices=[0, 1])")
    trainer.wait_for_output(cell, "going")
    trainer.interrupt()
    assert "are updated" in trainer.finish(cell).error["evalue"]


def test_a_resume_on_a_gpu_is_exact_and_its_checkpoint_is_on_the_cpu(trainer):
    trainer.run(JOB)

    @trainer.run
    def _():
        def die(step):
            assert step != 7 or os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"

        options = dict(nprocs=2, devices=[0, 0], seed=1, deterministic=True)
        run = launch(job, kwargs=dict(hook=die), run_dir="broken", max_restarts=1, **options)  # noqa: F821
        equal(run, launch(job, run_dir="whole", **options))  # noqa: F821
        assert all(each.is_cpu for each in torch.load(run.checkpoints.last)["model"].values())
        assert launch(lambda: nbddp.loader(X, 2, num_workers=1).pin_memory, nprocs=1, devices=[0]).value


def test_a_model_on_the_cpu_arrives_whole_on_the_cpu_in_a_second_launch(gpus):
    @gpus.run
    def _():
        model = nn.Sequential(nn.BatchNorm1d(6), model)  # noqa: F823
        job = lambda: (model(X).is_cpu, train())[0]
        assert on_gpus(job).value and on_gpus(job).value  # noqa: F821


@pytest.mark.gpu(count=2)
def test_groups_that_only_some_ranks_split_off(nb):
    @nb.run
    def _():
        def job():
            over_gloo, own = dist.new_group([0], backend="gloo"), [nbddp.rank()]
            dist.barrier(dist.new_group(own, use_local_synchronization=True) if nbddp.rank() else over_gloo)

        launch(job, devices=[0, 1])


@pytest.mark.gpu(count=2)
def test_a_cell_keeps_no_step_that_was_queued_behind_an_aborted_collective(trainer):
    @trainer.run
    def _():
        global alone, opt
        opt = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 3)

    trainer.run("%%ddp --devices 0,1\nnet = nbddp.prepare(model)\nfit(net, opt, 3)")
    trainer.fail("%%ddp\nassert nbddp.is_main()\nfit(net, opt, 1, 3)", "AssertionError")
    trainer.run("assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)")
