"""All that nbddp adds to a step of 10 ms: a bar, `log`, `prepare`, `loader`, and its watching and timing of the loop.

The speed of a shared machine drifts by far more than that. So the same two ranks take turns with and without nbddp's
patches, and count CPU time, leaving out that of the step's own matrix products. Those still empty the caches.
"""

import json
import statistics

from kernel import COMMON, Kernel, main, report, verdict

STEP, STEPS_A_TURN, TURNS = 0.010, 32, 60

JOB = """
import copy, inspect, json, psutil, sys, threading, time
import nbddp
from torch.nn.parallel import DistributedDataParallel as DDP
from tqdm.auto import tqdm

def switch():
    optimizers = sys.modules["torch.optim.optimizer"]
    places = [(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"), (DDP, "_pre_forward"), (dist.Work, "wait")]
    patched = [(cls, name, vars(cls)[name]) for cls, name in places]
    tables = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    hooks = [(each, dict(each)) for each in tables]

    def turn(on):
        for cls, name, method in patched:
            setattr(cls, name, method if on else inspect.unwrap(method))
        for table, ours in hooks:
            table.update(ours) if on else table.clear()
    return turn

def job(seconds, steps, turns):
    square, product, turn = torch.ones(256, 256), torch.empty(256, 256), switch()
    data = torch.ones(2 * steps * (turns + 3), 16)
    loader = torch.utils.data.DataLoader(data, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))
    bare = DDP(copy.deepcopy(model)), iter(loader), lambda **_: None
    ways = [bare, (nbddp.prepare(model), iter(tqdm(nbddp.loader(data, 1))), nbddp.log)]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net, _, _ in ways]
    (reporter,) = (each.ident for each in threading.enumerate() if each.name == "nbddp-reporter")
    clock, costs = time.pthread_getcpuclockid(reporter), []
    for number in range(2 * (turns + 2)):
        if number == 4:  # the first 64 steps are all timed
            costs, began, reported = [], time.monotonic(), time.clock_gettime(clock)
        turn(number % 2)
        (net, batches, log), opt, spent = ways[number % 2], optimizers[number % 2], []
        for _ in range(steps):
            end = time.monotonic() + seconds - 0.002
            while time.monotonic() < end:
                torch.mm(square, square, out=product)
            start = time.thread_time()
            loss = net(next(batches)).sum()
            opt.zero_grad(), loss.backward(), opt.step()
            log(loss=loss)
            spent.append(time.thread_time() - start)
        costs.append(sum(spent) / steps)
    return costs, (time.clock_gettime(clock) - reported) / (time.monotonic() - began)

before, began = time.process_time(), time.monotonic()
run = nbddp.notebook_launch(job, {arguments}, 2)
assert run.speed.bottleneck is not None
print(json.dumps([*run.value, (time.process_time() - before) / (time.monotonic() - began)]))
"""


def cost() -> None:
    with Kernel(COMMON) as kernel:
        kernel.run("import nbddp\nnbddp.notebook_launch(int, nprocs=2);")
        kernel.run(JOB.replace("{arguments}", repr([STEP, STEPS_A_TURN, TURNS])))
        costs, reporter, supervisor = json.loads(kernel.printed.splitlines()[-1])
    differences = [ours - bare for bare, ours in zip(costs[::2], costs[1::2], strict=True)]
    low, median, high = (each * 1e6 for each in statistics.quantiles(differences, n=4))
    print(f"\nMicroseconds of CPU time for each step of {STEP * 1000:.0f} ms (median and quartiles of {TURNS} turns)")
    report("torch alone, beside the matrix products", f"{statistics.median(costs[::2]) * 1e6:9.1f}")
    report("nbddp, in rank 0's loop", f"{median:9.1f}      ({low:.1f} to {high:.1f})")
    report("nbddp, in rank 0's reporting thread", f"{reporter * STEP * 1e6:9.1f}")
    report("nbddp, in the kernel, beside the ranks", f"{supervisor * STEP * 1e6:9.1f}")
    verdict("percent of a rank's step", 100 * (median / 1e6 / STEP + reporter), 1.0)


if __name__ == "__main__":
    main(cost)
