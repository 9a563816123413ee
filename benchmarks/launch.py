"""The wait for a launch through one DDP step."""

import functools
import statistics
import time

from kernel import COMMON, Kernel, compare, main, report, verdict

NBDDP = """
import nbddp
def train(): step(nbddp.prepare(model))
"""
LAUNCH = "run = nbddp.notebook_launch(train, nprocs=2)"
SCRIPT = "step(torch.nn.parallel.DistributedDataParallel(model))"

# Both peers fork the kernel, so it imports for them what DDP would import in each rank.
ACCELERATE = """
import torch._dynamo
from accelerate import Accelerator, notebook_launcher
def train(): step(Accelerator(cpu=True).prepare(model))
"""

LIGHTNING = """
import logging, torch._dynamo, lightning as L
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        assert dist.get_world_size() == 2
        return self.model(batch).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)

def fit():
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_steps=1, **quiet)
    trainer.fit(Lit(), torch.utils.data.DataLoader(torch.ones(8, 16), 4))
"""

IPYPARALLEL = f"""
import ipyparallel
def train(rank):
    join = f"dist.init_process_group('gloo', 'tcp://127.0.0.1:29511', rank={{rank}}, world_size=2)"
    exec({COMMON!r} + join + "; {SCRIPT}", {{}})

def launch():
    with ipyparallel.Cluster(n=2, log_level=40) as client:
        client[:].map_sync(train, range(2))
"""

TORCHRUNX = """
import torchrunx
def train(): step(torch.nn.parallel.DistributedDataParallel(model))
def launch(fn, *args): return torchrunx.Launcher(["localhost"], workers_per_host=2, backend="gloo").run(fn, *args)
"""

# The floor: it forks the kernel itself, sends nothing and brings nothing back.
FORK = """
import ctypes, gc, socket, torch._dynamo
ctypes.CDLL(None).__nss_configure_lookup(b"hosts", b"files")  # as in nbddp, the store asks no DNS
gc.freeze()

def fork(size=2):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, children = listener.getsockname()[1], []
        for rank in range(size):
            if not (pid := os.fork()):
                try:
                    fd = listener.fileno() if rank == 0 else None
                    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=fd)
                    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
                    step(torch.nn.parallel.DistributedDataParallel(model))
                    dist.barrier()
                    os._exit(0)
                finally:
                    os._exit(1)
            children.append(pid)
    assert all(os.waitpid(pid, 0)[1] == 0 for pid in children)
"""


def warm() -> None:
    with (
        Kernel(COMMON + NBDDP) as ours,
        Kernel(COMMON + ACCELERATE) as accelerate,
        Kernel(COMMON + LIGHTNING) as lightning,
        Kernel(COMMON + FORK) as floor,
    ):
        contenders = {
            "nbddp": lambda: ours.run(LAUNCH),
            "accelerate": lambda: accelerate.run("notebook_launcher(train, num_processes=2)"),
            "Lightning": lambda: lightning.run("fit()"),
            "bare fork": lambda: floor.run("fork()"),
            "nbddp, right after another launch": lambda: ours.run(LAUNCH) and ours.run(LAUNCH),
        }
        own, *peers, fork, at_once = compare("A warm launch", contenders, 20, warm_up=2, pause=0.4)
    verdict("nbddp / the faster of accelerate and Lightning", own / min(peers), 0.33)
    verdict("nbddp / bare fork", own / fork, 1.5)
    verdict("right after another / bare fork", at_once / fork, 1.5)


def first() -> None:
    def after_a_pause(launches: int) -> float:
        with Kernel(COMMON + NBDDP) as kernel:
            time.sleep(5)
            return [(kernel.run(LAUNCH), time.sleep(0.4))[0] for _ in range(launches)][-1]

    def with_the_import() -> float:
        with Kernel(COMMON) as kernel:
            return kernel.run(NBDDP + LAUNCH)

    with Kernel(COMMON + TORCHRUNX) as peer, Kernel(IPYPARALLEL) as engines:
        contenders = {
            "nbddp, five seconds after the import": functools.partial(after_a_pause, 1),
            "nbddp, the third launch": functools.partial(after_a_pause, 3),
            "nbddp, in the same cell as the import": with_the_import,
            "torchrun": lambda: peer.run(peer.torchrun(SCRIPT)),
            "torchrunx": lambda: peer.run("launch(train)"),
            "ipyparallel, with new engines": lambda: engines.run("launch()"),
        }
        paused, third, cold, torchrun, *_ = compare("A first launch", contenders, 5, warm_up=0)
    verdict("first / warm", paused / third, 2)
    verdict("with the import / torchrun", cold / torchrun, 1)


def heavy_imports() -> None:
    imports = "from transformers import GPT2LMHeadModel, Trainer"

    def second(pause: float) -> float:
        with Kernel(f"{COMMON}import nbddp\ndef train():\n    {imports}\n    step(nbddp.prepare(model))") as kernel:
            kernel.run(LAUNCH)
            time.sleep(pause)
            return kernel.run(LAUNCH)

    with Kernel("") as peer:
        contenders = {
            "nbddp, ten seconds after the first": functools.partial(second, 10),
            "nbddp, right after the first": functools.partial(second, 0),
            "torchrun": lambda: peer.run(peer.torchrun(f"{imports}\n{SCRIPT}")),
        }
        later, at_once, torchrun = compare(
            "The second launch of a job that imports transformers", contenders, 3, warm_up=0
        )
    verdict("ten seconds later / torchrun", later / torchrun, 0.15)
    verdict("right after / torchrun", at_once / torchrun, 0.15)


def more_ranks() -> None:
    medians = []
    with Kernel(COMMON + NBDDP) as ours, Kernel(COMMON + FORK) as floor:
        for size in (2, 4, 8, 16):
            contenders = {
                "nbddp": functools.partial(ours.run, f"run = nbddp.notebook_launch(train, nprocs={size})"),
                "bare fork": functools.partial(floor.run, f"fork({size})"),
            }
            medians.append(compare(f"{size} ranks", contenders, 7, pause=0.3 + size / 20))
    own, fork = ((large - small) / 14 for small, large in zip(medians[0], medians[-1], strict=True))
    verdict("time per further rank, nbddp / bare fork", own / fork, 1)


def import_and_idle() -> None:
    def seconds(name: str) -> float:
        with Kernel("" if name == "torch" else "import torch") as kernel:
            return kernel.run(f"import {name}")

    contenders = {f"import {name}": functools.partial(seconds, name) for name in ("nbddp", "torch")}
    own, torch = compare("Imports in a kernel, nbddp's after torch's", contenders, 5)
    verdict("nbddp / torch", own / torch, 0.1)

    with Kernel(COMMON + NBDDP + LAUNCH) as kernel:
        time.sleep(3)
        server, *spares = kernel.process.children(recursive=True)
        before = [sum(each.cpu_times()[:2]) for each in (server, *spares)]
        time.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in (server, *spares)) - sum(before)
        print("\nAn idle fork server")
        verdict("CPU seconds in ten seconds, with its spares", used, 0)
        report(
            "memory with its spares (PSS)",
            f"{sum(each.memory_full_info().pss for each in (server, *spares)) >> 20:9} MiB",
        )
        report(
            "of each spare alone (USS)",
            f"{statistics.mean(each.memory_full_info().uss for each in spares) / 2**20:9.0f} MiB",
        )


if __name__ == "__main__":
    main(warm, first, heavy_imports, more_ranks, import_and_idle)
