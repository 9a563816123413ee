"""What goes wrong only on a device."""

import re
import textwrap

import pytest
from cell_code import cell_text
from kernels import TRAINING

pytestmark = pytest.mark.gpu(count=2)
simulated = pytest.mark.gpu(simulated=True)

TRAINED = "%%ddp\nnet = nbddp.prepare(model)\nfit(net, opt, 3)"


def interrupted(kernel, code):
    cell = kernel.start(code)
    kernel.wait_for_output(cell, "going")
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "Interrupted", cell.traceback
    return cell


@pytest.mark.parametrize("way", ["nbddp.notebook_launch(job)", "%%ddp\njob()"], ids=["launch", "cell"])
def test_a_stop_inside_the_scalers_step(trainer, way):
    @trainer.run
    def _():
        global job, opt
        opt, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler(KIND)

        def job():
            net = nbddp.prepare(model)
            for step in range(10**6):
                opt.zero_grad()
                scaler.scale(net(X.to(KIND)).square().mean()).backward()
                scaler.step(opt), scaler.update()
                if step == 1:
                    print("going")

    assert "between two iterations" in interrupted(trainer, way).error["evalue"]
    left = "assert opt.state and not {'grad_scale', 'found_inf'} & vars(opt).keys()"
    trainer.run(left), trainer.run(f"%%ddp\n{left}")


@pytest.mark.parametrize("way", ["nbddp.notebook_launch(job)", "%%ddp\njob()"], ids=["launch", "cell"])
def test_after_a_device_side_assert_a_healthy_rank_gives_the_weights(trainer, way):
    @trainer.run
    def _():
        global alone, job
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 3)

        def job():
            train(3), nbddp.barrier()
            F.embedding(torch.tensor([0 if nbddp.rank() else 99], device=KIND), model.body.weight).sum().item()
            dist.barrier()

    cell = trainer.finish(trainer.start(way))
    assert "device-side assert" in cell.error["evalue"] and "CUDA_LAUNCH_BLOCKING" in cell.traceback
    trainer.run("assert_close(nbddp.last_run().weights, alone.state_dict(), atol=1e-4, rtol=1e-3)")
    trainer.run(TRAINED)


# As over NCCL: rank 0 has queued a step behind a collective that rank 1 never joins.
@cell_text
def AHEAD():
    global alone, alone_opt, check, job, simdevice
    import simdevice

    alone, alone_opt = copy.deepcopy((model, opt))
    fit(alone, alone_opt, 3)

    def job(ahead, behind=lambda: time.sleep(600)):
        train(3)
        if nbddp.rank() not in ahead:
            behind()
        simdevice.stall(), opt.step(), print("going"), dist.recv(torch.zeros(1), 1 - nbddp.rank())

    def check():
        assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)
        assert opt.state[model.head.bias]["step"] == 3


@simulated
def test_a_cell_keeps_no_step_that_was_queued_at_an_abort(trainer):
    trainer.run(AHEAD)
    trainer.fail("%%ddp\njob([0], lambda: 1 / 0)", "ZeroDivisionError")
    trainer.run("check()"), trainer.run("%%ddp\nsimdevice.resume(), model.cpu(), check();")


@simulated
@pytest.mark.slow
def test_nor_does_a_launch(trainer):
    trainer.run(AHEAD)
    assert "are updated" in interrupted(trainer, "nbddp.notebook_launch(job, ([0],))").error["evalue"]
    trainer.run("check()")
    assert "never averaged" in interrupted(trainer, "nbddp.notebook_launch(job, ([0, 1],))").error["evalue"]
    trainer.run("check()")


def test_variables_that_are_set_too_late(nb):
    nb.run("def job(): os.environ.update(NCCL_P2P_DISABLE='1', CUDA_VISIBLE_DEVICES='7')")
    (note,) = nb.run("nbddp.notebook_launch(job);").notes
    assert "env={'NCCL_P2P_DISABLE': '1'}" in note and "--env NCCL_P2P_DISABLE=1" in note and "devices=" in note
    assert not nb.run("%%ddp --env NCCL_P2P_DISABLE=1 --env A=b=c\nos.environ['NCCL_P2P_DISABLE'] = '1'").notes
    nb.run("%%ddp\nassert os.environ['A'] == 'b=c'")
    assert "Restarting" in nb.run("%%ddp --env A=d\nassert os.environ['A'] == 'd'").notes[0]
    for wrong in ("A", "RANK=1"):
        assert "UsageError" in nb.finish(nb.start(f"%%ddp --env {wrong}\npass")).stderr


def test_main_first_outlasts_the_groups_timeout(nb):
    @nb.run
    def _():
        global job

        def job():
            with nbddp.main_first():
                if nbddp.is_main():
                    time.sleep(3), open("downloaded", "w").close()
                return os.path.exists("downloaded")

        assert nbddp.notebook_launch(job, timeout=2).rank_values == [True, True]

    cell = nb.fail("nbddp.notebook_launch(lambda: nbddp.rank() and job())", "WorkerError")
    assert "rank 1 called nbddp.main_first, and rank 0 did not" in cell.error["evalue"]


def test_any_object_arrives_on_the_receivers_device(nb):
    @nb.run
    def _():
        class Box:
            def __init__(self):
                self.layer = nn.Linear(2, 2, device=KIND)
                self.parts, self.where = {torch.full((9,), nbddp.rank(), device=KIND)[2:4]}, nbddp.device()

        def job():
            boxes = [*nbddp.gather(Box()), nbddp.broadcast(Box())]
            assert all(type(box.layer.bias) is nn.Parameter and box.layer.bias.requires_grad for box in boxes)
            found = {each for box in boxes for each in (box.layer.bias.device, box.where, min(box.parts).device)}
            return found == {nbddp.device()}, [min(box.parts).tolist() for box in boxes]

        assert nbddp.notebook_launch(job).rank_values == [(True, [[0, 0], [1, 1], [0, 0]])] * 2


@simulated
def test_a_logged_tensor_shows_once_it_has_arrived_and_is_never_waited_for(nb):
    @nb.run
    def _():
        import simdevice

        def job():
            simdevice.stall()
            nbddp.log(loss=torch.tensor(0.25, device=KIND), count=torch.tensor([2**40 + 1], device=KIND))
            assert simdevice.faults.queued
            simdevice.resume()
            while not os.path.exists("seen"):
                time.sleep(0.01)
            for step in range(5000):  # more than there are slots
                nbddp.log(many=torch.tensor(step, device=KIND))

        run = nbddp.notebook_launch(job, nprocs=1, background=True)
        while len(run.metrics) < 2 and run.status == "running":
            time.sleep(0.01)
        open("seen", "w").close()
        assert dict(run.wait().metrics) == {"loss": [0.25], "count": [2**40 + 1], "many": list(range(5000))}


def test_a_default_device_and_loaders_of_every_sort(nb):
    @nb.run
    def _():
        def job(default, **options):
            torch.set_default_device(default)
            batches = list(nbddp.loader(range(8), 2, shuffle=True, **options))
            assert {each.device for each in batches} == {nbddp.device()}
            assert torch.ones(1).device.type == (default or "cpu")
            return torch.cat(batches).tolist()

        sorts = {}, {"num_workers": 2}, {"pin_memory": True}
        usual = nbddp.notebook_launch(job, (None,), seed=0).rank_values
        assert all(nbddp.notebook_launch(job, (KIND,), kwargs=each, seed=0).rank_values == usual for each in sorts)
        torch.set_default_device(KIND)
        try:
            where = lambda: torch.ones(1).device == nbddp.device()
            assert nbddp.notebook_launch(where).rank_values == launch(where).rank_values == [True, True]
        finally:
            torch.set_default_device(None)


def with_start_up(new_kernel, tmp_path, device, lines):
    site = tmp_path / "site-packages"  # so that it is not taken for the user's code
    (site / "__pycache__").mkdir(parents=True)
    (site / "sitecustomize.py").write_text(textwrap.dedent(lines))
    return new_kernel({"PYTHONPATH": f"{site}:{device[0]['PYTHONPATH']}"})


@simulated
@pytest.mark.slow
def test_a_slow_start_of_the_device_is_no_hang(new_kernel, tmp_path, device):
    slow = """
        import time, torch
        torch.sim.set_device = lambda at, set_device=torch.sim.set_device: (time.sleep(7), set_device(at))
    """
    cell = with_start_up(new_kernel, tmp_path, device, slow).run("nbddp.notebook_launch(int);")
    assert any("starting" in page for page in cell.pages) and not re.findall("No progress[^<]*", "".join(cell.pages))


@simulated
@pytest.mark.slow
def test_a_gpu_like_apples_serves_one_rank(new_kernel, tmp_path, device):
    like_mps = """
        import os
        from nbddp._devices.accelerator import TRAITS
        os.environ["SIM_DEVICES"], TRAITS["sim"] = "1", TRAITS["mps"]
    """
    kernel = with_start_up(new_kernel, tmp_path, device, like_mps)
    kernel.run(f"{TRAINING}\njob = lambda: (train(), nbddp.device().type, isinstance(nbddp.prepare(model), DDP))[1:]")
    assert not kernel.run("assert nbddp.notebook_launch(job).rank_values == [('sim', False)]").notes
    (note,) = kernel.run("assert nbddp.notebook_launch(job, nprocs=2).rank_values == [('cpu', True)] * 2").notes
    assert "they run on the CPU" in note and kernel.value("len(nbddp.last_run().metrics['loss'])") == 3
    assert "nprocs=1" in kernel.fail("nbddp.notebook_launch(job, devices=[0, 0])", "ValueError").error["evalue"]


@cell_text
def BIG():
    global P, model, opt, simdevice
    import simdevice

    model = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, 1)).to(KIND)
    opt = torch.optim.Adam(model.parameters(), foreach=True)
    P = sum(each.nbytes for each in model.parameters())
    os.environ["SIM_MEMORY"] = str(int(8.5 * P))


@simulated
@pytest.mark.parametrize("way", ["nbddp.notebook_launch(train);", "%%ddp\ntrain()"], ids=["launch", "cell"])
def test_state_that_would_crowd_out_a_rank_waits_on_the_cpu(new_kernel, way):
    kernel = new_kernel()
    kernel.run(TRAINING + BIG)
    notes = [note for _ in range(3) for note in kernel.run(way).notes]
    assert len(notes) == 1 and "the state of opt stays on the CPU" in notes[0], notes
    kernel.run("%ddp stop\nassert simdevice.stats().peak < 1.1 * P and opt.state[model[0].bias]['step'] == 9")
    kernel.run("fit(model, opt, 1); assert not opt.state[model[0].bias]['exp_avg'].is_cpu")


@simulated
def test_weights_that_do_not_fit_come_back_on_the_cpu(new_kernel):
    kernel = new_kernel()
    kernel.run(TRAINING + BIG)

    @kernel.run
    def cell():
        global taken
        taken = torch.empty(int(6.5 * P), dtype=torch.uint8, device=KIND)
        bias, before = model[0].bias, snapshot(model[0])
        launch(lambda: fit(nbddp.prepare(model.double()), opt, 1))
        assert model[0].bias is bias and all(each.is_cpu and each.dtype is torch.float64 for each in model.parameters())
        assert not same(before, snapshot(model[0]))
        fit(model, opt, 1)

    assert "no room for the new weights" in cell.notes[0]
