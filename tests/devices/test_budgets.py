"""Device memory and copies, by the simulated device's counters, for GPT-2's architecture with AdamW."""

import pathlib
import subprocess
import sys

import accelerator
import pytest
from cell_code import cell_text

pytestmark = [pytest.mark.gpu(simulated=True), pytest.mark.frameworks, pytest.mark.timeout(400)]

GPT2 = pathlib.Path(__file__).with_name("gpt2.py")


@cell_text
def COUNTING():
    global P, counted, gc, job
    import gc

    import simdevice

    P = sum(each.nbytes for each in new_model().parameters())  # noqa: F821

    def counted(pids):
        found = [simdevice.stats(pid, reset=True) for pid in pids]
        assert all(each.unpinned < 0.01 * P + each.to_device for each in found), found
        return [round(each.peak / P, 3) for each in found], [round(each.to_host / P, 3) for each in found]

    def job():
        loop(nbddp.prepare(model), opt)  # noqa: F821
        return os.getpid()


@pytest.fixture(scope="module")
def under_torchrun(loopback_only):
    """A rank's peak, in P."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", GPT2]
    env = [f"{name}={value}" for name, value in {**accelerator.ENV, "GLOO_SOCKET_IFNAME": "lo"}.items()]
    done = subprocess.run([*loopback_only, "env", *env, *command], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and 5 < float(done.stdout) < 6.5, done.stdout + done.stderr
    return float(done.stdout)


@pytest.fixture
def gpt2(nb):
    nb.run(GPT2.read_text().partition("if __name__")[0] + COUNTING)
    return nb


@pytest.mark.parametrize("home", ["cpu", "sim"])
@pytest.mark.parametrize("way", ["launch", "cell"])
def test_ten_runs(gpt2, under_torchrun, way, home):
    gpt2.run(f"model = new_model().to({home!r}); opt = torch.optim.AdamW(model.parameters())")
    run = "pids = nbddp.notebook_launch(job).rank_values" if way == "launch" else "%%ddp\npids = nbddp.gather(job())"
    peaks, copied = zip(*(gpt2.run(run) and gpt2.value("counted(pids)") for _ in range(10)), strict=True)
    assert all(under_torchrun - 0.1 < peak <= under_torchrun + 0.1 for each in peaks for peak in each), peaks
    assert max(peaks[-1]) <= max(peaks[0]) + 0.01, peaks
    assert all(4 <= first < 4.01 and second < 0.01 for first, second in copied), copied  # weights, gradients, moments
    assert gpt2.value("int(opt.state[model.lm_head.weight]['step']), model.device.type") == (30, home)


def test_cells_that_replace_what_is_large(gpt2, under_torchrun):
    new_optimizer = "opt = torch.optim.AdamW(model.parameters())"
    gpt2.run(f"%%ddp\nmodel = new_model(); {new_optimizer}; pids = nbddp.gather(job())")
    gpt2.run("counted(pids); first, saved = model, copy.deepcopy(opt.state_dict())")
    for line in (new_optimizer, "opt.zero_grad(); opt.load_state_dict(saved)", f"model = new_model(); {new_optimizer}"):
        gpt2.run("saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, saved)")
        gpt2.run(f"%%ddp\n{line}\njob();")
        assert max(gpt2.value("counted(pids)")[0]) <= under_torchrun + 0.1, line
    assert gpt2.value("model is not first")


def test_folds_are_flat_and_their_weights_come_back(gpt2, under_torchrun):
    @gpt2.run
    def _():
        global run

        def fold():
            model = new_model()  # noqa: F821
            loop(nbddp.prepare(model), torch.optim.AdamW(model.parameters()))  # noqa: F821
            return model.lm_head.weight[0, 0].item()

        run = nbddp.notebook_launch(lambda: ([fold() for _ in range(5)], os.getpid()))
        assert [each["lm_head.weight"][0, 0].item() for each in run.all_weights.values()] == run.value[0]

    peaks, copied = gpt2.value("counted([pid for _, pid in run.rank_values])")
    assert max(peaks) <= under_torchrun + 0.1 and copied[0] < 5.05 and copied[1] < 0.05, (peaks, copied)


@pytest.mark.parametrize("home", ["cpu", "sim"])
def test_reading_a_typo_and_a_frozen_part_copy_nothing(gpt2, under_torchrun, home):
    gpt2.run(f"model = new_model().to({home!r}); opt = torch.optim.AdamW(model.parameters())")
    gpt2.run("%%ddp\npids = [*nbddp.gather(job())]")
    gpt2.run("counted([*pids, os.getpid()])")
    gpt2.run("%%ddp\nwith torch.no_grad(): model(tokens())")
    gpt2.fail("%%ddp\nmodel(no_such_name)", "NameError")
    peaks, copied = gpt2.value("counted([*pids, os.getpid()])")
    assert max(copied) < 0.01 and max(peaks[:2]) <= under_torchrun + 0.1, (peaks, copied)

    gpt2.run(f"""
        model = new_model().to({home!r}).requires_grad_(False)
        opt = torch.optim.AdamW(model.transformer.ln_f.requires_grad_().parameters())
        pids = nbddp.notebook_launch(job).rank_values
    """)
    assert max(gpt2.value("counted(pids)")[1]) < 0.01


def test_recovery_sends_what_differs_from_device_to_device(gpt2, under_torchrun):
    gpt2.run("model = new_model(); opt = torch.optim.AdamW(model.parameters())")
    gpt2.run("%%ddp\npids = nbddp.gather(job())")
    gpt2.run("counted(pids); before = copy.deepcopy((model.state_dict(), opt.state_dict()['state']))")
    gpt2.fail("%%ddp\nif nbddp.rank(): opt.step(), opt.state.pop(model.lm_head.weight), 1 / 0", "ZeroDivisionError")
    peaks, copied = gpt2.value("counted(pids)")
    assert max(copied) < 0.01 and max(peaks) <= under_torchrun + 0.1, (peaks, copied)

    @gpt2.run
    def _():
        # %%ddp
        assert_close((model.state_dict(), opt.state_dict()["state"]), before, rtol=0, atol=0, check_device=False)  # noqa: F821


def test_auto_has_the_memory_and_the_traffic_of_ddp(gpt2):
    @gpt2.run
    def _():
        import psutil
        import simdevice

        def job(by_hand):
            """A rank's peak in P, and the bytes that it sends in three steps."""
            model, batch = new_model().to("sim"), torch.arange(1024, device="sim").view(64, 16)  # noqa: F821
            net, rows = (DDP(model), batch.chunk(2)[nbddp.rank()]) if by_hand else (model, batch)
            opt = torch.optim.AdamW(model.parameters())
            for step in range(5):
                if step == 2:
                    before = psutil.Process().io_counters().write_chars
                opt.zero_grad(), net(rows, labels=rows).loss.backward(), opt.step()
            return simdevice.stats().peak / P, psutil.Process().io_counters().write_chars - before

        by_hand, auto = (nbddp.notebook_launch(job, [way], auto=not way).rank_values for way in (True, False))
        for (peak, sent), (their_peak, they_sent) in zip(auto, by_hand, strict=True):
            assert peak <= their_peak + 0.1 and 3 * P <= sent <= 1.1 * they_sent, (auto, by_hand)
        print(auto, by_hand)
