"""Runs scripts under torchrun, in a network namespace with loopback alone."""

import os
import subprocess
import sys

import psutil
from kernels import TIMEOUT, is_running, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


def start(command, folder, **env):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TEST_RUN": str(folder), **env}
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, folder, status=0):
    """Gives what it printed, once nothing is left of it."""
    try:
        printed = process.communicate(timeout=3 * TIMEOUT)[0]
    finally:
        for each in (left := _started_in(folder)):
            each.kill()
    assert process.returncode == status, printed
    wait_until(lambda: not any(map(is_running, left)), 5)
    assert not left, printed
    return printed


def _started_in(folder):
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("TEST_RUN") == str(folder) and is_running(each)]


def run(loopback_only, nprocs, folder, *arguments, status=0, **env):
    command = [*loopback_only, *TORCHRUN, f"--nproc-per-node={nprocs}", *map(str, arguments)]
    return finish(start(command, folder, **env), folder, status)
