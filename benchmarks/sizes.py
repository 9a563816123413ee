"""Launches and cells with what people have in a notebook: big Python data sets, and a model with its optimizer."""

import threading
import time
from collections.abc import Callable

from kernel import COMMON, Kernel, compare, main, report, verdict
from payload import memory_of

# By name: how to make `count` of them, that count, and how to change one.
DATA_SETS = {
    "dict records": (
        "[{'text': f'review {n} is a short line of text', 'label': n % 5, 'ids': [*range(n % 9999, n % 9999 + 16)]}"
        " for n in range(count)]",
        100_000,
        "data[777]['label'] += 1",
    ),
    "(path, label) pairs": (
        "[(f'imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG', n % 1000) for n in range(count)]",
        1_280_000,
        "data[777] = (data[777][0], data[777][1] + 1)",
    ),
    "(small tensor, label) pairs": (
        "[(torch.full((64,), float(n)), n % 10) for n in range(count)]",
        50_000,
        "data[777][0].add_(1);",
    ),
}

_COLUMNS = "{'text': [f'review {n} is a short line of text' for n in range(count)], 'label': range(count)}"
OTHER_DATA = {
    "rows of a DataFrame with two text columns": (
        f"__import__('pandas').DataFrame({_COLUMNS} | {{'path': [f'train/{{n}}.jpg' for n in range(count)]}})",
        1_000_000,
    ),
    "rows of a Hugging Face Dataset in memory": (f"__import__('datasets').Dataset.from_dict({_COLUMNS})", 100_000),
    "NumPy arrays": ("[np.full(64, n, 'f4') for n in range(count)]", 50_000),
    "dataclass instances": ("[Sample(f'review {n} is a short line of text', n % 5) for n in range(count)]", 100_000),
}

BOTH = f"""{COMMON}
import dataclasses, gc, pickle, numpy as np

@dataclasses.dataclass
class Sample:
    text: str
    label: int
"""
OURS = f"""{BOTH}
import nbddp
def empty(): step(nbddp.prepare(model))
def train():
    empty()
    return len(data)
def launch(fn): return nbddp.notebook_launch(fn, nprocs=2)
"""
THEIRS = f"""{BOTH}
import torch._dynamo
from accelerate import Accelerator, notebook_launcher
def train():
    step(Accelerator(cpu=True).prepare(model))
    return len(data)
"""
LAUNCH, PEER, CELL = "run = launch(train)", "notebook_launcher(train, num_processes=2)", "%%ddp 2\nsize = len(data)"
FORGET = "%ddp stop"  # which also drops what launches have kept

GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
model, tokens = GPT2LMHeadModel(GPT2Config()), torch.arange(16)[None]
opt = torch.optim.AdamW(model.parameters())

def one_step(net, opt):
    net(tokens, labels=tokens).loss.backward()
    opt.step()
    opt.zero_grad()
"""
GPT2_OURS = f"{COMMON}import gc, nbddp{GPT2}def train(): one_step(nbddp.prepare(model), opt)"
GPT2_THEIRS = f"""{COMMON}{GPT2}
import torch._dynamo
from accelerate import Accelerator, notebook_launcher

def train(saves):
    accelerator = Accelerator(cpu=True)
    one_step(*accelerator.prepare(model, opt))
    if saves and accelerator.is_main_process:
        torch.save((model.state_dict(), opt.state_dict()), "state.pt")

def launch(saves=True):
    notebook_launcher(train, (saves,), num_processes=2)
    if saves:
        weights, state = torch.load("state.pt")
        model.load_state_dict(weights), opt.load_state_dict(state)
"""
GPT2_LAUNCH = "run = nbddp.notebook_launch(train, nprocs=2)"


def make(maker: str, count: int, *kernels: Kernel) -> None:
    for kernel in kernels:
        kernel.run(f"data = run = None; count = {count}; data = {maker}; gc.collect();")


def timed(kernel: Kernel, cell: str, after: str = "") -> Callable[[], float]:
    """Each contender starts from an idle machine, and leaves one."""

    def measure() -> float:
        if after:
            kernel.run(after)
            kernel.wait_until_idle()
        seconds = kernel.run(cell)
        kernel.wait_until_idle()
        return seconds

    return measure


def back_to_back(kernel: Kernel, cell: str) -> Callable[[], float]:
    """The second of two, for which no spare rank has had time to load the data."""

    def measure() -> float:
        kernel.run(cell)
        return timed(kernel, cell)()

    return measure


def data_sets() -> None:
    with Kernel(OURS) as ours, Kernel(THEIRS) as peer:
        ours.run("launch(empty);")
        for what, (maker, count, change) in DATA_SETS.items():
            make(maker, count, ours, peer)
            has_tensors = "tensor" in what
            pickled = min(peer.run("pickle.loads(pickle.dumps(data, 5));") for _ in range(1 if has_tensors else 3))
            launches = {
                "accelerate": timed(peer, PEER),
                "nbddp, with no data": timed(ours, "run = launch(empty)", FORGET),
                "nbddp, the first launch": timed(ours, LAUNCH),
                "nbddp, unchanged": timed(ours, LAUNCH),
                "nbddp, one changed": timed(ours, LAUNCH, change),
            }
            theirs, empty, first, same, changed = compare(f"{count:,} {what}", launches, 3, warm_up=0)
            in_a_row = {"accelerate": back_to_back(peer, PEER), "nbddp": back_to_back(ours, LAUNCH)}
            their_hurried, hurried = compare("Unchanged, and right after another launch", in_a_row, 3, warm_up=0)
            cells = {"unchanged": timed(ours, CELL), "one changed": timed(ours, CELL, change)}
            ours.run(CELL)
            cell, cell_changed = compare("A %%ddp cell that reads them", cells, 3, warm_up=0)
            ours.run("%%ddp\nseen = nbddp.gather(repr(data[777]))")
            ours.run(f"{FORGET}\nassert seen == [repr(data[777])] * 2 == launch(lambda: repr(data[777])).rank_values")
            report("one pickle round trip", f"{pickled * 1000:9.2f} ms")
            verdict("unchanged launch, back to back / accelerate", hurried / their_hurried, 1.5 if has_tensors else 1)
            verdict("unchanged launch, after a pause / accelerate", same / theirs, 1.5 if has_tensors else 1)
            verdict("first launch, less an empty one / pickle", (first - empty) / pickled, 0.1 if has_tensors else 1.5)
            verdict("unchanged cell / accelerate", cell / theirs, 1)
            verdict("one changed, launch / first launch", changed / first, 1)
            verdict("one changed, cell / first launch", cell_changed / first, 1)


def other_data() -> None:
    with Kernel(OURS) as ours, Kernel(THEIRS) as peer:
        for what, (maker, count) in OTHER_DATA.items():
            make(maker, count, ours, peer)
            ours.run(f"{LAUNCH}; launch(empty);")  # after which the fork server has the libraries
            contenders = {"accelerate": timed(peer, PEER), "nbddp": timed(ours, LAUNCH)}
            theirs, same = compare(f"{count:,} {what}, unchanged", contenders, 3)
            verdict("nbddp / accelerate", same / theirs, 3)


def ten_times() -> None:
    with Kernel(OURS) as ours:
        ours.run("launch(empty);")
        for what, (maker, count, _) in DATA_SETS.items():
            figures, pickled = [], []
            for size in (count, 10 * count):
                make(maker, size, ours)
                seconds = min(timed(ours, LAUNCH, FORGET)() for _ in range(2 if size == count else 1))
                ours.run(f"{FORGET}\nrun = None; __import__('ctypes').CDLL(None).malloc_trim(0);")
                ours.wait_until_idle()
                figures.append((seconds, memory_of(ours, "launch(lambda: (len(data), __import__('time').sleep(0.3)))")))
                if "tensor" not in what:  # which would take minutes
                    pickled.append(ours.run("pickle.loads(pickle.dumps(data, 5)) and None"))
            print(f"\nThe first launch with {count:,} {what}, and with ten times as many")
            report("seconds, MiB of all processes", "; ".join(f"{each:.2f}, {peak >> 20}" for each, peak in figures))
            verdict("time", figures[1][0] / figures[0][0], 11)
            if pickled:
                report("the same for a plain pickle round trip", f"{pickled[1] / pickled[0]:9.3f}")
            verdict("memory", figures[1][1] / figures[0][1], 11)


def gpt2() -> None:
    with Kernel(GPT2_OURS) as ours, Kernel(GPT2_THEIRS) as peer:
        ours.wait_until_idle()
        first, their_first = timed(ours, GPT2_LAUNCH)(), timed(peer, "launch()")()
        contenders = {
            "nbddp": timed(ours, GPT2_LAUNCH),
            "accelerate, with torch.save and torch.load": timed(peer, "launch()"),
            "accelerate, bringing nothing back": timed(peer, "launch(False)"),
        }
        own, theirs, floor = compare("GPT-2 with AdamW, one step", contenders, 3, warm_up=0)
        report("the first time: nbddp, accelerate", f"{first * 1000:9.2f} ms, {their_first * 1000:.2f} ms")
        ours.run("assert all(each['step'] == 4 for each in opt.state.values())")
    verdict("nbddp / accelerate", own / theirs, 0.5)
    report("the floor: bringing nothing back / accelerate", f"{floor / theirs:9.3f}")
    verdict("the first time", first / their_first, 1.5)


def kernel_memory() -> None:
    setup = f"""{COMMON}import gc, nbddp
def new():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))
    return model, torch.optim.AdamW(model.parameters())
def train():
    nbddp.prepare(model)(torch.ones(1, 1024)).sum().backward()
    opt.step()
    opt.zero_grad()
model, opt = new()
nbddp.notebook_launch(train, nprocs=2)
del model, opt
nbddp.notebook_launch(int, nprocs=2)
gc.collect(), __import__("ctypes").CDLL(None).malloc_trim(0)
"""
    with Kernel(setup) as kernel:
        size, base, during, rests = 3 * 12 * 1024 * 1025 * 4, kernel.memory(), [], []
        kernel.run("model, opt = new()")
        for _ in range(20):
            running = threading.Thread(target=kernel.run, args=[GPT2_LAUNCH])
            running.start()
            while running.is_alive():
                during.append(kernel.memory())
                time.sleep(0.01)
            kernel.run("del run")
            rests.append(kernel.memory()[1] - base[1])
        kernel.run("nbddp.notebook_launch(int, nprocs=2); gc.collect()")  # `last_run` held it too
        dropped = kernel.memory()[1] - base[1]
    resident, with_segments = (max(each) - first for each, first in zip(zip(*during, strict=True), base, strict=True))
    print(f"\nThe kernel's memory over 20 launches, in units of a model and its optimizer ({size >> 20} MiB)")
    verdict("peak, resident", resident / size, 2.1)
    verdict("peak, with the segments that it holds open", with_segments / size, 2.1)
    verdict("once the run is dropped, with those", dropped / size, 1.1)
    verdict("after the last launch / after the second", rests[-1] / rests[1], 1.02)


if __name__ == "__main__":
    main(data_sets, other_data, ten_times, gpt2, kernel_memory)
