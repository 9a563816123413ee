"""What a %%ddp cell costs on two warm ranks: beside ipyparallel's %%px, and beside a hash of its data."""

from kernel import Kernel, compare, main, report, verdict

NBDDP = """
import psutil, time, torch, xxhash, nbddp

def cpu_seconds():
    kernel = psutil.Process()
    return [sum(each.cpu_times()[:2]) for each in (kernel, *kernel.children()[0].children())]
"""

IPYPARALLEL = """
import ipyparallel
client = ipyparallel.Cluster(n=2, log_level=40).start_and_connect_sync(activate=True)
"""

CHECKS = 10


def busiest_process(kernel: Kernel, cell: str) -> float:
    """CPU seconds per cell, in whichever of the kernel and the ranks used the most."""
    kernel.run("before = cpu_seconds()")
    for _ in range(CHECKS):
        kernel.run(cell)
    kernel.run("print(max(after - first for first, after in zip(before, cpu_seconds())))")
    return float(kernel.printed) / CHECKS


def cells() -> None:
    with Kernel(NBDDP) as ours, Kernel(IPYPARALLEL) as peer, Kernel(NBDDP) as loaded:
        for kernel in (ours, loaded):
            kernel.run("%%ddp 2 --devices cpu\npass")
        loaded.run("big = torch.rand(1 << 28); rows = [[n] for n in range(100_000)]")
        loaded.run("%%ddp\nbig[0], rows[0];")
        contenders = {
            "plain cell": lambda: ours.run("x = 1"),
            "%%ddp": lambda: ours.run("%%ddp\nx = 1"),
            "%%ddp, with 1 GiB and 100,000 lists unread": lambda: loaded.run("%%ddp\nx = 1"),
            "%%px": lambda: peer.run("%%px\nx = 1"),
        }
        plain, trivial, beside_data, px = compare("A trivial cell", contenders, 200)
        peer.run("client.cluster.stop_cluster_sync()")

        loaded.run("before = psutil.Process().io_counters().write_chars")
        loaded.run("%%ddp\nx = big[0].item()")
        loaded.run("print(psutil.Process().io_counters().write_chars - before)")
        written = int(loaded.printed)
        one_pass = busiest_process(loaded, "xxhash.xxh3_128_intdigest(big.numpy());")
        as_sent = busiest_process(loaded, "%%ddp\nx = big[0].item()")
        loaded.run("big[0] = 2")  # from now on each rank has a copy of its own, which it must hash too
        loaded.run("%%ddp\nx = big[0].item()")
        as_copies = busiest_process(loaded, "%%ddp\nx = big[0].item()")
    report("one xxh3 pass over 1 GiB", f"{one_pass * 1000:9.2f} ms of CPU")
    verdict("what %%ddp adds / what %%px adds", (trivial - plain) / (px - plain), 0.5)
    verdict("with unread variables / without", beside_data / trivial, 1.2)
    verdict("checking 1 GiB, shared / one pass", as_sent / one_pass, 1.5)
    verdict("checking 1 GiB, a copy per rank / one pass", as_copies / one_pass, 1.5)
    verdict("MiB written for a cell that reads it again", written / 2**20, 1)


def plain_cells() -> None:
    libraries = "import lightning, transformers\ntransformers.Trainer, transformers.GPT2LMHeadModel"
    with Kernel(f"import nbddp\n{libraries}") as ours, Kernel(libraries) as floor:
        ours.run("nbddp.notebook_launch(int, nprocs=2, devices='cpu')")
        ours.run("%%ddp 2 --devices cpu\npass")
        contenders = {"with nbddp": lambda: ours.run("x = 1"), "without": lambda: floor.run("x = 1")}
        with_us, without = compare("A plain cell, with transformers and Lightning imported", contenders, 200)
    verdict("ms that nbddp adds", (with_us - without) * 1000, 5)


def kept_model() -> None:
    with Kernel(NBDDP) as kernel:
        kernel.run("model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(32)))")
        change = "model[0].weight.data[0] += 1"
        kernel.run(f"%%ddp 2 --devices cpu --keep model\n{change}")
        contenders = {
            "a trivial cell": lambda: kernel.run("%%ddp\nx = 1"),
            "a cell that changes the kept model": lambda: kernel.run(f"%%ddp\n{change}"),
        }
        trivial, kept = compare("--keep, with 512 MiB of weights in 64 tensors", contenders, 50)
    verdict("with the kept model / trivial", kept / trivial, 2)


if __name__ == "__main__":
    main(cells, plain_cells, kept_model)
