"""Seeded faults at every phase of a launch, until enough have landed.

A fault has landed if the cell ended with that fault's error. One that came too early or too late is checked as well,
but not counted. Its phase is the one that the ranks were in when it was sent, which may be later than it was aimed at.
"""

import collections
import contextlib
import os
import random
import time

import psutil
import pytest
from cell_code import cell_text
from kernels import TIMEOUT

WANTED = int(os.environ.get("TEST_FAULTS") or 300 * float(os.environ.get("TEST_STRESS_SHARE", 1)))
SEED = int(os.environ.get("TEST_FAULT_SEED", 0))
STEPS = 30
PHASES = ["starting", "training", "returning"]  # before, in and after the loop
INTERRUPTED = ("Interrupted", "KeyboardInterrupt")
# Each kind's errors, and how often it comes in a round at each phase. Those that take seconds come once.
KINDS = {
    "raise": (("AssertionError",), 4),
    "kill a rank": (("WorkerError",), 6),
    "kill the fork server": (("WorkerError",), 1),
    "interrupt": (INTERRUPTED, 6),
    "double click": (INTERRUPTED, 4),
    "suspend, interrupt": (INTERRUPTED, 1),
    "suspend, interrupt twice": (INTERRUPTED, 1),
}

pytestmark = [pytest.mark.stress, pytest.mark.timeout(600 + 10 * WANTED)]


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
        def reach(step):
            assert (nbddp.rank(), step) != raiser
            if step in (0, steps):
                with open(f"phase{nbddp.rank()}", "a") as file:
                    file.write(".")

        assert (nbddp.rank(), -1) != raiser
        net = nbddp.prepare(model)
        for step, x in enumerate(nbddp.loader(torch.zeros(2 * steps, 300), 1)):
            reach(step)
            net(x).sum().backward()
            for each in model.parameters():
                each.grad.fill_(-1)
            opt.step(), opt.zero_grad(), time.sleep(0.002)
            opt.param_groups[0]["count"] += 1
        reach(steps)

    def count():
        (whole,) = {value for each in model.parameters() for value in each.unique().tolist()}
        assert whole == opt.param_groups[0]["count"]
        return int(whole)


class Saboteur:
    def __init__(self, kernel, folder):
        self.kernel, self.chance = kernel, random.Random(SEED)
        self.marks = [folder / f"phase{rank}" for rank in range(2)]

    def rounds(self):
        faults = [(kind, aim) for kind, (_, times) in KINDS.items() for aim in [*range(len(PHASES))] * times]
        while True:
            yield from self.chance.sample(faults, len(faults))

    def phase(self):
        return max(mark.stat().st_size for mark in self.marks)

    def await_phase(self, phase):
        deadline = time.monotonic() + TIMEOUT
        while self.phase() < phase:
            assert time.monotonic() < deadline, f"the job never got to {PHASES[phase]}"
            time.sleep(0.0005)

    def launch_with(self, kind, aim):
        """Gives the cell, and the fault's phase, or None if there was nobody to hit."""
        kernel = self.kernel
        # Drawn first, so that the timing has no say in the later faults.
        pause, victim, when, gap = self.chance.choice([0, 0.2]), *(self.chance.random() for _ in range(3))
        for mark in self.marks:
            mark.write_text("")
        time.sleep(pause)  # with spare ranks, or without
        raiser = (int(victim * 2), [-1, int(when * STEPS), STEPS][aim]) if kind == "raise" else None
        cell = kernel.start(f"print('go', flush=True)\nlaunch(job, {STEPS}, {raiser})")
        kernel.wait_for_output(cell, "go")
        if kind == "raise":
            return cell, aim
        self.await_phase(min(aim, 1))
        time.sleep([0.001 + 0.06 * when, 0.06 * when, 0][aim])
        victims = kernel.fork_servers() if kind == "kill the fork server" else kernel.ranks()
        if aim == 2:  # it is over in less time than finding the victims takes
            self.await_phase(aim)
            time.sleep(0.01 * when**2)
        phase = self.phase()
        if kind.startswith(("kill", "suspend")):
            is_hit = False
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                process = victims[int(victim * len(victims))]
                process.kill() if kind.startswith("kill") else process.suspend()
                is_hit = True
            if kind.startswith("kill") or not is_hit:
                return cell, phase if is_hit else None
        kernel.interrupt()
        if kind == "double click":
            time.sleep(0.001 + 0.05 * gap)
            kernel.interrupt()
        # One interrupt waits for the results of a rank that has left its function, however long they take.
        elif kind == "suspend, interrupt twice" or (kind == "suspend, interrupt" and self.phase() == 2):
            time.sleep(1.5)
            kernel.interrupt()
        return cell, phase


def check(kind, error, trained, story):
    if error["ename"] is None:
        # A second interrupt can also land in IPython, and cut off its report of the first.
        assert (trained == STEPS and kind != "raise") or kind == "double click", story
        return
    assert error["ename"] in KINDS[kind][0], story
    if error["ename"] not in INTERRUPTED:
        assert trained == 0, story
    elif error["ename"] == "Interrupted" and "finished" not in error["evalue"]:
        assert trained == 0 or "are updated" in error["evalue"], story
        assert trained == 0 or "as they were" not in error["evalue"], story


def table(landed, sent):
    rows = [("", *PHASES, "missed")]
    for kind in KINDS:
        counts = [landed[kind, phase] for phase in PHASES]
        rows.append((kind, *counts, sent[kind] - sum(counts)))
    lines = [f"{first:<26}" + "".join(f"{each:>10}" for each in rest) for first, *rest in rows]
    return "\n".join([f"\n{landed.total()} of {sent.total()} faults landed, with seed {SEED}", *lines])


def test_random_faults(new_kernel, tmp_path):
    kernel, landed, sent = new_kernel(), collections.Counter(), collections.Counter()
    kernel.run(f"os.chdir({str(tmp_path)!r})\n{COUNTING}")
    saboteur = Saboteur(kernel, tmp_path)

    def absent():
        seen = {word for pair in landed for word in pair}
        return [each for each in (*KINDS, *PHASES) if each not in seen]

    try:
        for kind, aim in saboteur.rounds():
            if (landed.total() >= WANTED and not absent()) or sent.total() >= 2 * WANTED + 100:
                break
            before = kernel.value("launch(job, 1, display='none') and count()")
            cell, phase = saboteur.launch_with(kind, aim)
            error = kernel.finish(cell).error or {"ename": None, "evalue": ""}
            story = sent.total(), kind, PHASES[aim], error["ename"], error["evalue"]
            check(kind, error, kernel.value("count()") - before, story)
            kernel.check_clean()
            sent[kind] += 1
            if phase is not None and error["ename"] is not None:
                landed[kind, PHASES[phase]] += 1
                if landed.total() % 100 == 0:
                    print(f"{landed.total()} have landed", flush=True)
    finally:
        print(table(landed, sent))
    assert not absent(), f"no fault landed of these kinds, or in these phases: {absent()}"
    assert landed.total() >= WANTED
