"""A real kernel whose cells are timed as a user sees them: from the request until it is idle again."""

import socket
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, setup: str) -> None:
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            sys.exit("The peers listen on every interface. Run this through benchmarks/loopback-only.")
        self._manager, self._client = start_new_kernel(extra_arguments=["--log-level=ERROR"])
        self.printed = ""
        self.run(setup)

    def __enter__(self) -> "Kernel":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel()

    def run(self, code: str) -> float:
        self.printed = ""
        start = time.perf_counter()
        reply = self._client.execute_interactive(code, timeout=300, output_hook=self._note)
        elapsed = time.perf_counter() - start
        if reply["content"]["status"] != "ok":
            raise RuntimeError("\n".join([self.printed, *reply["content"]["traceback"]]))
        return elapsed

    def _note(self, message: dict[str, Any]) -> None:
        self.printed += message["content"].get("text", "")


def compare(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Time them in turns, after two rounds of warming up. Prints and returns the medians."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 2):
        for name, measure in contenders.items():
            times[name].append(measure())
    medians = {}
    for name, seconds in times.items():
        low, medians[name], high = statistics.quantiles(seconds[2:], n=4)
        print(f"{name:<44}{medians[name] * 1000:8.1f} ms   (quartiles {low * 1000:.1f} to {high * 1000:.1f})")
    return medians


def verdict(what: str, ratio: float, target: float) -> bool:
    print(f"{what:<44}{ratio:8.2f}      target {target}: {'met' if ratio <= target else 'MISSED'}")
    return ratio <= target
