"""A real kernel whose cells are timed as a user sees them: from the request until it is idle again."""

import contextlib
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.manager import start_new_kernel

TIME_LIMIT = 300  # seconds, for any one cell of any contender

# Every contender gets one thread per rank and loopback. The store's DNS query for loopback's name would only fail here.
COMMON = """
import os
os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
import torch, torch.distributed as dist
model = torch.nn.Linear(16, 16)

def step(net):
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    net(torch.ones(4, 16)).sum().backward()
    opt.step()
    assert dist.get_world_size() > 1 and isinstance(net, torch.nn.parallel.DistributedDataParallel)
"""

_END = "dist.barrier()\nprint(end='', flush=True)\nos._exit(0)"  # gloo sometimes aborts an orderly exit
_CHECK = "assert done.returncode == 0, done.stderr\nprint(done.stdout)"

misses: list[str] = []


class Kernel:
    def __init__(self, setup: str) -> None:
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            sys.exit("The peers listen on every interface. Run this through benchmarks/loopback-only.")
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self._manager, self._client = start_new_kernel(
            extra_arguments=["--log-level=ERROR"],
            cwd=self._folder.name,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.process = psutil.Process(self._manager.provisioner.pid)
        self.printed = ""
        self.run(setup)

    def __enter__(self) -> "Kernel":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel()
        self._folder.cleanup()

    def run(self, code: str) -> float:
        self.printed = ""
        start = time.perf_counter()
        reply = self._client.execute_interactive(code, timeout=TIME_LIMIT, output_hook=self._note)
        elapsed = time.perf_counter() - start
        if reply["content"]["status"] != "ok":
            raise RuntimeError("\n".join([self.printed, *reply["content"]["traceback"]]))
        return elapsed

    def number(self, code: str) -> float:
        """The last thing that the cell prints."""
        self.run(code)
        return float(self.printed.split()[-1])

    def wait_until_idle(self) -> None:
        """As between a user's cells: the last ranks have gone, and spare ones have started and loaded."""
        quiet, deadline = 0, time.monotonic() + TIME_LIMIT
        while quiet < 5 and time.monotonic() < deadline:
            time.sleep(0.04)
            try:
                states = {each.status() for each in (self.process, *self.process.children(recursive=True))}
            except psutil.NoSuchProcess:
                states = {psutil.STATUS_RUNNING}
            quiet = quiet + 1 if states <= {psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE} else 0

    def memory(self) -> tuple[int, int]:
        """What is resident in the kernel, and that with all of each segment that it has open or mapped."""
        folder, segments = Path(f"/proc/{self.process.pid}"), {}
        for link in (*(folder / "fd").iterdir(), *(folder / "map_files").iterdir()):
            with contextlib.suppress(OSError):  # it was closed meanwhile
                if re.match("/memfd:.*nbddp", os.readlink(link)):
                    segments[link.stat().st_ino] = link.stat().st_blocks * 512
        own, shared = (
            int(each) << 10 for each in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", (folder / "status").read_text())
        )
        return own + shared, own + sum(segments.values())

    def torchrun(self, body: str) -> str:
        """The cell that runs `body` as a script on two ranks."""
        (self.folder / "job.py").write_text(f"{COMMON}\ndist.init_process_group('gloo')\n{body}\n{_END}")
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "job.py",
        ]
        return f"done = __import__('subprocess').run({command}, capture_output=True, text=True)\n{_CHECK}"

    def _note(self, message: dict[str, Any]) -> None:
        self.printed += message["content"].get("text", "")


def compare(
    title: str, contenders: Mapping[str, Callable[[], float]], rounds: int, *, warm_up: int = 1, pause: float = 0.0
) -> list[float]:
    """Measure them in turns, and print and return the medians. `pause` lets one's aftermath end before the next."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, measure in contenders.items():
            time.sleep(pause)
            times[name].append(measure())
    print(f"\n{title} (median and quartiles of {rounds})")
    medians = []
    for name, seconds in times.items():
        low, median, high = statistics.quantiles(seconds[warm_up:], n=4, method="inclusive")
        report(name, f"{median * 1000:9.2f} ms   ({low * 1000:.2f} to {high * 1000:.2f})")
        medians.append(median)
    return medians


def report(what: str, figure: str) -> None:
    print(f"  {what:<52}{figure}", flush=True)


def verdict(what: str, ratio: float, target: float, *, at_least: bool = False) -> None:
    met = ratio >= target if at_least else ratio <= target
    report(what, f"{ratio:9.3f}      target {target}: {'met' if met else 'MISSED'}")
    misses.extend([] if met else [what])


def main(*parts: Callable[[], None]) -> None:
    """Run those that the command line names, or all."""
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
    sys.exit(f"Missed: {'; '.join(misses)}" if misses else 0)
