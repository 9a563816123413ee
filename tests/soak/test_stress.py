"""A day's use of one kernel. Each test is seeded and has a time limit."""

import contextlib
import os
import random
import time

import psutil
import pytest
from cell_code import cell_text
from kernels import PRELUDE, TRAINING, wait_until

pytestmark = [pytest.mark.stress, pytest.mark.timeout(2500)]
SHARE = float(os.environ.get("TEST_STRESS_SHARE", 1))


def test_500_launches_and_2000_cells_leave_everything_flat(new_kernel):
    kernel = new_kernel(prelude=PRELUDE + TRAINING)

    @kernel.run
    def _():
        global ctypes, gc, job
        import ctypes
        import gc

        def job():
            train(), print("text")
            return torch.ones(100_000)

    def measure():
        kernel.run("%ddp stop\nlaunch(print)\ngc.collect(), ctypes.CDLL(None).malloc_trim(0);")
        kernel.check_clean()
        wait_until(lambda: len(kernel.descendants()) == 1 and len(kernel.descendants(spares=True)) == 3)
        both = (kernel.process, *kernel.hosts())
        return [(each.num_fds(), each.num_threads()) for each in both], [each.memory_full_info().uss for each in both]

    def use(launches, cells):
        for _ in range(launches):
            kernel.run("run = launch(job)")
        for number in range(cells):
            kernel.run(
                ["%%ddp 2 --devices cpu\nbig = job()", "%%ddp 2\nmine = nbddp.rank()", "%%ddp 2\ntrain(1)"][number % 3]
            )
            if number == cells // 2:
                halfway = [each.memory_info().rss for each in sorted(kernel.ranks(), key=lambda each: each.pid)]
        at_the_end = [each.memory_info().rss for each in sorted(kernel.ranks(), key=lambda each: each.pid)]
        return max(after - before for before, after in zip(halfway, at_the_end, strict=True))

    use(20, 60)
    counts, memory = measure()
    on_a_rank = use(int(500 * SHARE), int(2000 * SHARE))
    later_counts, later_memory = measure()
    growth = [after - before for before, after in zip(memory, later_memory, strict=True)]
    print(
        f"growth in MiB of the kernel, the host and a rank: {[round(each / 2**20, 1) for each in (*growth, on_a_rank)]}"
    )
    # IPython itself keeps each cell's text and output. One leaked result per run would be 400 MiB.
    assert later_counts == counts and growth[0] < 30 << 20 and max(growth[1], on_a_rank) < 5 << 20


@cell_text
def COUNTING():
    global count, each, job
    # After n whole iterations every number in the model is n, and so is the optimizer's count.
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 1))
    for each in model.parameters():
        nn.init.zeros_(each)
    opt = torch.optim.SGD(model.parameters(), lr=1)
    opt.param_groups[0]["count"] = 0

    def job(steps, raiser=None):
        net = nbddp.prepare(model)
        for step, x in enumerate(nbddp.loader(torch.zeros(2 * steps, 300), 1)):
            assert (nbddp.rank(), step) != raiser
            net(x).sum().backward()
            for each in model.parameters():
                each.grad.fill_(-1)
            opt.step(), opt.zero_grad(), time.sleep(0.002)
            opt.param_groups[0]["count"] += 1

    def count():
        (whole,) = {value for each in model.parameters() for value in each.unique().tolist()}
        assert whole == opt.param_groups[0]["count"]
        return int(whole)


FAULTS = ["kill a rank", "kill the host", "interrupt", "interrupt twice", "raise"] * 4 + ["suspend a rank"]


def test_300_random_faults(new_kernel):
    kernel, chance = new_kernel(), random.Random(0)
    kernel.run(COUNTING)
    for number in range(int(300 * SHARE)):
        fault, before = chance.choice(FAULTS), kernel.value("launch(job, 1, display='none') and count()")
        time.sleep(chance.choice([0, 0.2]))  # with spare ranks, or without
        raiser = (chance.randrange(2), chance.randrange(20)) if fault == "raise" else None
        cell = kernel.start(f"print('go', flush=True)\nlaunch(job, 100, {raiser})")
        kernel.wait_for_output(cell, "go")
        time.sleep(chance.uniform(0.03, 0.55) ** 2)
        pick, gap = chance.random(), chance.uniform(0.001, 0.05)
        victims = kernel.hosts() if fault == "kill the host" else kernel.ranks()
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # too early, or too late
            if "kill" in fault:
                victims[int(pick * len(victims))].kill()
            elif fault == "suspend a rank":
                victims[int(pick * len(victims))].suspend()
        if "interrupt" in fault or "suspend" in fault:
            kernel.interrupt()
        if fault == "interrupt twice":
            time.sleep(gap)
            kernel.interrupt()
        error = kernel.finish(cell).error or {"ename": None, "evalue": ""}

        story = number, fault, error["ename"], error["evalue"]
        trained = kernel.value("count()") - before
        if error["ename"] is None:
            # A second interrupt can also land in IPython, and cut off its report of the first.
            assert (trained == 100 and fault != "raise") or fault == "interrupt twice", story
        elif error["ename"] in ("Interrupted", "KeyboardInterrupt"):
            assert "interrupt" in fault or "suspend" in fault, story
            if error["ename"] == "Interrupted" and "finished" not in error["evalue"]:
                assert trained == 0 or "are updated" in error["evalue"], story
                assert trained == 0 or "as they were" not in error["evalue"], story
        else:
            assert (error["ename"], trained) == ("AssertionError" if fault == "raise" else "WorkerError", 0), story
        kernel.check_clean()
