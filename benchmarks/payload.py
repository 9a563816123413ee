"""Large data and many small objects, on their way to the ranks and back."""

import functools
import threading
import time

import psutil
from kernel import COMMON, Kernel, compare, main, report, verdict
from launch import TORCHRUNX

OURS = """
import nbddp, numpy as np, time

def write(data):
    fd, view = os.memfd_create("floor"), memoryview(np.asarray(data)).cast("B")
    while view:
        view = view[os.write(fd, view) :]
    os.close(fd)

def launch(fn, *args, nprocs=2): return nbddp.notebook_launch(fn, args, nprocs)
"""
ENGINES = """
import ipyparallel, numpy as np
client = ipyparallel.Cluster(n=2, log_level=40).start_and_connect_sync()
client[:].execute("import numpy as np, torch", block=True)
"""

MAKERS = {"tensor": "torch.ones(1 << 28)", "array": "np.ones(1 << 28, 'f4')"}
SMALL = {
    "tensors in a model": ("torch.nn.ParameterList(torch.ones(4) for _ in range({}))", 1000),
    "numbers in one tensor": ("torch.ones({})", 1 << 25),
}


def one_gib() -> None:
    for kind, make in MAKERS.items():
        with Kernel(COMMON + OURS) as ours, Kernel(COMMON + ENGINES) as engines:
            for kernel in (ours, engines):
                kernel.run(f"data = {make}")

            def timed(kernel: Kernel, cell: str) -> float:
                seconds = kernel.run(cell)
                kernel.run("out = None" + "; launch(int);" * (kernel is ours))  # frees what the last run holds
                return seconds

            made = f"lambda: nbddp.rank() or {make}"
            cells = {
                "one write into shared memory": (ours, "write(data)"),
                "making it on a rank": (ours, f"launch(lambda: nbddp.rank() or len({make}));"),
                "nbddp, in": (ours, "launch(len, data);"),
                "nbddp, made and out": (ours, f"out = launch({made}).value"),
                "ipyparallel, in": (engines, "client[:].apply_sync(len, data);"),
                "ipyparallel, made and out": (engines, f"out = client[0].apply_sync(lambda: {make})"),
            }
            contenders = {name: functools.partial(timed, *each) for name, each in cells.items()}
            floor, making, sent, back, *theirs = compare(f"A 1 GiB {kind}", contenders, 3, pause=0.3)
            engines.run("client.cluster.stop_cluster_sync()")
        with Kernel(f"{COMMON}{TORCHRUNX}import numpy as np\ndata = {make}") as peer:
            contenders = {
                "torchrunx, in": lambda: peer.run("launch(len, data);"),
                "torchrunx, made and out": lambda make=make: peer.run(f"launch(lambda: dist.get_rank() or {make});"),
            }
            theirs += compare("The same", contenders, 2, warm_up=0)
        verdict("in / one write", sent / floor, 1.5)
        verdict("out, less making it / one write", (back - making) / floor, 2)
        verdict("in / the faster peer", sent / min(theirs[::2]), 1)
        verdict("out / the faster peer", back / min(theirs[1::2]), 1)


def memory_of(kernel: Kernel, cell: str) -> int:
    """The peak PSS of the kernel and all below it, beyond that before the cell. Shared memory counts mapped or not."""

    def now() -> int:
        total = psutil.virtual_memory().shared
        for process in (kernel.process, *kernel.process.children(recursive=True)):
            try:
                with open(f"/proc/{process.pid}/smaps_rollup") as sizes:
                    total += sum(
                        int(line.split()[1]) << 10 for line in sizes if line.startswith(("Pss_Anon", "Pss_File"))
                    )
            except OSError:
                continue  # it has ended
        return total

    before = peak = now()
    running = threading.Thread(target=kernel.run, args=[cell])
    running.start()
    while running.is_alive():
        peak = max(peak, now())
        time.sleep(0.05)
    return peak - before


def dataset() -> None:
    with Kernel(
        f"{COMMON}{OURS}data = torch.utils.data.TensorDataset(torch.rand(1 << 16, 1 << 12))\nlaunch(int)"
    ) as ours:
        ours.run("def read(): return [float(x.sum()) for x, in torch.utils.data.DataLoader(data, 64)], time.sleep(1)")
        cell = "launch(read, nprocs=4)"
        print("\nA 1 GiB dataset, all of it read on each of 4 ranks")
        verdict("GiB beyond the kernel's own copy", memory_of(ours, cell) / 2**30, 1.2)


def proportions() -> None:
    for what, (make, count) in SMALL.items():
        with Kernel(f"{COMMON}{OURS}small, large = {make.format(count)}, {make.format(10 * count)}") as ours:
            sizes = {"nothing": "[]", f"{count:,}": "small", f"{10 * count:,}": "large"}
            contenders = {size: functools.partial(ours.run, f"launch(len, {name});") for size, name in sizes.items()}
            none, small, large = compare(f"Sending {what}", contenders, 3, pause=0.4)
        verdict("time for ten times as many / ten", (large - none) / (small - none) / 10, 1.5)
        peaks = []
        for size in (0, count, 10 * count):
            with Kernel(f"{COMMON}{OURS}data = {make.format(size)}\nlaunch(int)\ntime.sleep(0.5)") as ours:
                peaks.append(memory_of(ours, "launch(lambda: (len(data), time.sleep(0.5)))"))
        report("memory, all processes", ", ".join(f"{peak >> 20} MiB" for peak in peaks))
        verdict("memory for ten times as many / ten", (peaks[2] - peaks[0]) / (peaks[1] - peaks[0]) / 10, 1.5)


if __name__ == "__main__":
    main(one_gib, dataset, proportions)
