"""Sharded models: the memory of the ranks and the kernel, a launch there and back, and the cost of a step."""

import sys

from kernel import Kernel, compare, main, report, verdict

SMALL = "small" in sys.argv  # only to see that it runs
if SMALL:
    sys.argv.remove("small")

ENVIRONMENT = """
import os
os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
import re, time, torch, torch.distributed as dist
from torch import nn
"""

# Each process's peak is counted from where it stood before the model came.
STACK = f"""
WIDTH, DEPTH = 1024, {8 if SMALL else 32}
P = DEPTH * WIDTH * WIDTH * 4

def build():
    with torch.device("meta"):
        return nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)])

def memory(field):
    return int(re.search(rf"{{field}}:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

def begin():
    open("/proc/self/clear_refs", "w").write("5")
    return memory("VmRSS")

def loop(net, opt, steps=2):
    for _ in range(steps):
        net(torch.ones(4, WIDTH)).sum().backward()
        opt.step(), opt.zero_grad()
"""

OURS = """
import nbddp
from safetensors.torch import save_file
save_file({f"{at}.weight": torch.eye(WIDTH) for at in range(DEPTH)}, "base.safetensors")

def job(model, kind, saves=True):
    before = begin()
    net = nbddp.prepare(model, shard=True, weights="base.safetensors")
    state = {"model": net, "opt": kind(net.parameters(), 1e-6)}
    nbddp.restore(state)
    loop(net, state["opt"])
    if saves:
        nbddp.save(state), nbddp.save_weights(net, "tuned")
    return (memory("VmHWM") - before) / P

def peak(kind, nprocs=4, **options):
    return max(nbddp.notebook_launch(job, (build(), kind), nprocs, **options).rank_values)
"""

BY_HAND = """
import torch._dynamo
from torch.distributed.fsdp import fully_shard

def shard(model):
    for module in (*model, model):
        fully_shard(module)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(1e-3)
    return model

def peak():
    before = begin()
    net = shard(build())
    loop(net, torch.optim.AdamW(net.parameters()))
    dist.all_reduce(most := torch.tensor((memory("VmHWM") - before) / P), dist.ReduceOp.MAX)
    return float(most)
"""

TIMED = """
def timed(net):
    opt = torch.optim.AdamW(net.parameters(), 1e-6)
    loop(net, opt)
    times = []
    for _ in range(9):
        dist.barrier()
        start = time.perf_counter()
        loop(net, opt, 1)
        times.append(time.perf_counter() - start)
    return sorted(times)[4]
"""

GPT2 = f"""
from transformers import GPT2Config, GPT2LMHeadModel
model = GPT2LMHeadModel(GPT2Config(use_cache=False, **{ {"n_layer": 2, "vocab_size": 1000} if SMALL else {} }))
opt, tokens = torch.optim.AdamW(model.parameters(), 1e-5), torch.arange(16)[None]

def step(net, opt):
    net(tokens, labels=tokens).loss.backward()
    opt.step(), opt.zero_grad()
"""

THERE_AND_BACK = """
import nbddp
def train(): step(nbddp.prepare(model, shard=True), opt)
def launch(): nbddp.notebook_launch(train, nprocs=2)
"""

# accelerate forks the kernel, so what it has trained gets back only through a file.
ACCELERATE = """
import torch._dynamo
from accelerate import Accelerator, notebook_launcher

def train():
    accelerator = Accelerator(cpu=True)
    net, optimizer = accelerator.prepare(model, opt)
    step(net, optimizer)
    accelerator.save({"model": accelerator.get_state_dict(net), "opt": optimizer.state_dict()}, "state.pt")

def launch():
    notebook_launcher(train, num_processes=2)
    state = torch.load("state.pt")
    model.load_state_dict(state["model"]), opt.load_state_dict(state["opt"])
"""


def under_torchrun(kernel: Kernel, body: str, nprocs: int, *, same_allocator: bool = True) -> float:
    """Rank 0's value of `body`. On the CPU, `prepare` has glibc map large blocks, so by default this does too."""
    allocator = "__import__('ctypes').CDLL(None).mallopt(-3, 128 << 10)" if same_allocator else ""
    script = (
        f"{ENVIRONMENT}{STACK}{BY_HAND}{TIMED}\n{allocator}\nresult = {body}\nif not dist.get_rank(): print(result)"
    )
    return kernel.number(kernel.torchrun(script).replace("--nproc-per-node=2", f"--nproc-per-node={nprocs}"))


def memory() -> None:
    print("\nFrom the meta device through a checkpoint and an export on 4 ranks, in units of the parameters' bytes")
    with Kernel(ENVIRONMENT + STACK + OURS) as kernel:
        kernel.run("nbddp.notebook_launch(lambda: torch.optim.SGD([nn.Parameter()]) and None, nprocs=4)")
        kernel.run("before = begin()")
        verdict("a rank's peak with SGD", kernel.number("print(peak(torch.optim.SGD, run_dir='a'))"), 0.9)
        resumed = kernel.number("print(peak(torch.optim.SGD, 3, run_dir='a', resume=True))")
        report("the same, resumed on 3 ranks", f"{resumed:9.3f}")
        ours = kernel.number("print(peak(torch.optim.AdamW, run_dir='b'))")
        verdict("the kernel's growth", kernel.number("print((memory('VmHWM') - before) / P)"), 0.2)
        theirs, by_default = (under_torchrun(kernel, "peak()", 4, same_allocator=each) for each in (True, False))
        report("a rank's peak with AdamW", f"{ours:9.3f}")
        report("torchrun, which only trains", f"{theirs:9.3f}")
        report("the same, with glibc's default settings", f"{by_default:9.3f}")
        verdict("nbddp - torchrun", ours - theirs, 0.1)


def there_and_back() -> None:
    with Kernel(ENVIRONMENT + GPT2 + THERE_AND_BACK) as ours, Kernel(ENVIRONMENT + GPT2 + ACCELERATE) as accelerate:
        ours.wait_until_idle()
        first = ours.run("launch()") / accelerate.run("launch()")
        contenders = {"nbddp, sharded": lambda: ours.run("launch()"), "accelerate": lambda: accelerate.run("launch()")}
        own, theirs = compare(
            "GPT-2 with AdamW: a step on 2 ranks, and both back", contenders, 2 if SMALL else 5, pause=1
        )
        ours.run("def train(): step(nbddp.prepare(model), opt)")
        replicated = min(ours.run("launch()") for _ in range(1 if SMALL else 3))
    verdict("nbddp / accelerate with a save and a load", own / theirs, 0.75)
    verdict("the same, with DDP in place of sharding", replicated / theirs, 0.75)
    report("the same, at the kernel's first launch", f"{first:9.3f}")


def step() -> None:
    ours = "timed(nbddp.prepare(build(), shard=True, weights='base.safetensors'))"
    with Kernel(ENVIRONMENT + STACK + OURS + TIMED) as kernel:
        contenders = {
            "nbddp": lambda: kernel.number(f"print(nbddp.notebook_launch(lambda: {ours}, nprocs=2).value)"),
            "torchrun": lambda: under_torchrun(kernel, "timed(shard(build()))", 2),
            "torchrun, with glibc's default settings": lambda: under_torchrun(
                kernel, "timed(shard(build()))", 2, same_allocator=False
            ),
        }
        own, theirs, by_default = compare("A sharded step with AdamW", contenders, 2 if SMALL else 5, warm_up=0)
    verdict("nbddp / torchrun", own / theirs, 1.03)
    report("nbddp / torchrun with glibc's default settings", f"{own / by_default:9.3f}")


if __name__ == "__main__":
    main(memory, there_and_back, step)
