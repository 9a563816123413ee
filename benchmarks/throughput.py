"""What a bar, `log` and nbddp's own watching cost a training loop, beside a silent one under torchrun.

A shared machine's speed drifts by a fifth within seconds, which would hide the cost. So all jobs run at once, and take
turns of one second, in which the others' processes are suspended.
"""

import contextlib
import mmap
import statistics
import struct
import threading
import time

import psutil
from kernel import COMMON, Kernel, main, report, verdict

TURN, TURNS, JOBS = 1.0, 10, 4

# Rank 0 writes its steps and the time into a file, in which the benchmark says at which step to end.
LOOP = """
import mmap, struct, time

def loop(net, work, bar=iter, log=lambda **_: None):
    data, square, product = torch.ones(1_000_000, 16), torch.ones(256, 256), torch.empty(256, 256)
    batches = torch.utils.data.DataLoader(data, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))
    opt, is_main = torch.optim.SGD(net.parameters(), lr=0.1), dist.get_rank() == 0
    with open("steps", "r+b") as file:
        shared = mmap.mmap(file.fileno(), 0)
    for step, x in enumerate(bar(batches)):
        loss = net(x).sum()
        for _ in range(work):
            torch.mm(square, square, out=product)
        opt.zero_grad(), loss.backward(), opt.step()
        log(loss=loss)
        if is_main:
            struct.pack_into("qd", shared, 0, step, time.monotonic())
        if step == struct.unpack_from("q", shared, 16)[0]:
            break
"""

NBDDP = """
import nbddp
from tqdm.auto import tqdm
def train(work): loop(nbddp.prepare(model), work, tqdm, nbddp.log)
"""
# nbddp schedules gloo's threads so, which hides the cost of the rest. With it, torchrun is the floor.
TUNING = """
for thread in os.listdir("/proc/self/task"):
    if "gloo" in open(f"/proc/self/task/{thread}/comm").read():
        os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
"""
PRODUCT = """
import timeit
square, product = torch.ones(256, 256), torch.empty(256, 256)
print(1.2 * timeit.timeit(lambda: torch.mm(square, square, out=product), number=1000) / 1000)  # slower between steps
"""


class Job:
    def __init__(self, kernel: Kernel, cell: str) -> None:
        with open(kernel.folder / "steps", "w+b") as file:
            file.write(struct.pack("qdq", 0, 0.0, -1))
            file.flush()
            self._shared = mmap.mmap(file.fileno(), 0)
        self._cell = threading.Thread(target=kernel.run, args=[cell])
        self._cell.start()
        while self._progress()[0] < 400:
            assert self._cell.is_alive(), "the job has ended early"
            time.sleep(0.1)
        self._processes = [kernel.process, *kernel.process.children(recursive=True)]
        self._signal(psutil.Process.suspend)

    def _progress(self) -> tuple[int, float]:
        return struct.unpack_from("qd", self._shared)

    def _signal(self, how) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                how(process)

    def turn(self) -> float:
        """Seconds per step."""
        self._signal(psutil.Process.resume)
        time.sleep(0.1)  # for the timers that fell due meanwhile
        first, start = self._progress()
        time.sleep(TURN)
        last, end = self._progress()
        self._signal(psutil.Process.suspend)
        return (end - start) / (last - first)

    def close(self) -> None:
        struct.pack_into("q", self._shared, 16, self._progress()[0] + 5)
        self._signal(psutil.Process.resume)
        self._cell.join()


Turn = tuple[float, float, float]  # seconds per step: nbddp's, torchrun's and the floor's


def measure(ours: Kernel, peer: Kernel, floor: Kernel, work: int, jobs: int) -> list[Turn]:
    def script(tuning: str) -> str:
        return f"{LOOP}\nnet = torch.nn.parallel.DistributedDataParallel(model)\n{tuning}\nloop(net, {work})"

    turns = []
    for _ in range(jobs):
        with (
            contextlib.closing(Job(peer, peer.torchrun(script("")))) as theirs,
            contextlib.closing(Job(floor, floor.torchrun(script(TUNING)))) as tuned,
            contextlib.closing(Job(ours, f"run = nbddp.notebook_launch(train, [{work}], 2)")) as own,
        ):
            turns += [(own.turn(), theirs.turn(), tuned.turn()) for _ in range(TURNS)]
    return turns


def show(title: str, turns: list[Turn]) -> None:
    print(f"\n{title} (median and quartiles of {len(turns)} turns each)")
    columns = {
        "nbddp, with a bar and log, ms": [own * 1000 for own, _, _ in turns],
        "torchrun, silent, ms": [theirs * 1000 for _, theirs, _ in turns],
        "the same with nbddp's scheduling of gloo, ms": [tuned * 1000 for _, _, tuned in turns],
        "cost per step beyond that, microseconds": [(own - tuned) * 1e6 for own, _, tuned in turns],
    }
    for name, values in columns.items():
        low, median, high = statistics.quantiles(values, n=4)
        report(name, f"{median:9.2f}      ({low:.2f} to {high:.2f})")


def steps() -> None:
    with Kernel(COMMON + LOOP + NBDDP) as ours, Kernel("") as peer, Kernel("") as floor:
        show("An empty step", empty := measure(ours, peer, floor, 0, 1))
        left = 0.010 - statistics.median(theirs for _, theirs, _ in empty)
        work = round(left / ours.number(PRODUCT))
        show("A step of about 10 ms", turns := measure(ours, peer, floor, work, JOBS))
    report("steps per second, nbddp / torchrun so scheduled", f"{statistics.median(t[2] / t[0] for t in turns):9.3f}")
    verdict("steps per second, nbddp / torchrun", statistics.median(t[1] / t[0] for t in turns), 0.98, at_least=True)


if __name__ == "__main__":
    main(steps)
