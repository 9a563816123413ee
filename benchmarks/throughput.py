"""What a bar, `log` and nbddp's own watching cost a training loop, beside a silent one under torchrun."""

from kernel import COMMON, Kernel, compare, main, report, verdict

LOOP = """
import time

def loop(net, steps, work, bar=iter, log=lambda **_: None):
    opt, batches = torch.optim.SGD(net.parameters(), lr=0.1), torch.utils.data.DataLoader(torch.ones(steps, 16))
    for _ in range(3):
        net(torch.ones(16)).sum().backward()
    start = time.perf_counter()
    for x in bar(batches):
        loss = net(x).sum()
        for _ in range(work):
            SQUARE @ SQUARE
        opt.zero_grad(), loss.backward(), opt.step()
        log(loss=loss)
    dist.get_rank() or print((time.perf_counter() - start) / steps)

SQUARE = torch.ones(256, 256)
"""

NBDDP = """
import nbddp, timeit
from tqdm.auto import tqdm
def train(steps, work): loop(nbddp.prepare(model), steps, work, tqdm, nbddp.log)
"""


def steps() -> None:
    with Kernel(COMMON + LOOP + NBDDP) as ours, Kernel("") as peer:
        products = round(0.009 / ours.number("print(min(timeit.repeat(lambda: SQUARE @ SQUARE, number=100)) / 100)"))
        for title, count, work in (("A step of about 10 ms", 400, products), ("An empty step", 3000, 0)):
            script = f"{LOOP}\nloop(torch.nn.parallel.DistributedDataParallel(model), {count}, {work})"
            cell = f"run = nbddp.notebook_launch(train, ({count}, {work}), 2)"
            contenders = {
                "nbddp, with a bar and log": lambda cell=cell: ours.number(cell),
                "torchrun, silent": lambda script=script: peer.number(peer.torchrun(script)),
            }
            own, torchrun = compare(title, contenders, 7 if work else 3, warm_up=0, pause=0.5)
            report("cost per step", f"{(own - torchrun) * 1e6:9.0f} microseconds")
            if work:
                verdict("steps per second, nbddp / torchrun", torchrun / own, 0.98, at_least=True)


if __name__ == "__main__":
    main(steps)
