"""python -m nbddp doctor"""

import os
import re
import subprocess
import sys

import pytest


def doctor(*arguments, prefix=(), **env):
    command = [*prefix, sys.executable, "-m", "nbddp", "doctor", *arguments]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=350)


@pytest.mark.slow
def test_on_a_machine_that_works():
    done = doctor()
    assert (done.returncode, done.stderr) == (0, "") and "\nnbddp works here.\n" in done.stdout
    assert "set NBDDP_LOG=" in done.stdout.splitlines()[-1]
    topics = re.findall(r"^(?:ok|note) +(.+?)  ", done.stdout, re.MULTILINE)
    assert set(topics) >= {"versions", "GPUs", "memory", "open files", "widgets", "launch", "all-reduce", "training"}


@pytest.mark.slow
def test_a_launch_that_fails_has_its_fix_and_the_status_tells():
    without_loopback = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*without_loopback, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("no network namespace can be made here")
    done = doctor("--timeout=12", prefix=without_loopback, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and re.search(r"PROBLEM +launch .*Fix: Check that the loopback", done.stdout, re.DOTALL)


@pytest.mark.slow
def test_wrong_sums_are_a_problem(tmp_path):
    """As with a machine whose copies between GPUs are broken."""
    (tmp_path / "sitecustomize.py").write_text("import torch.distributed as dist\ndist.all_reduce = lambda *_: None")
    done = doctor(PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "PROBLEM  all-reduce  The ranks got [1.0, 2.0], not 3.0" in done.stdout


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.timeout(400)
def test_the_full_check(device):
    done = doctor("--full", "--width=128", **device[0])
    assert done.returncode == 0, done.stdout + done.stderr
    topics = re.findall(r"^ok +(.+?)  ", done.stdout, re.MULTILINE)
    assert set(topics) >= {
        "GPU 0",
        "plain DDP",
        "launches",
        "cells",
        "folds",
        "recovery",
        "new layer",
        "helpers",
        "assert",
    }
    assert re.search(r"Copied to the CPU: 4.00P", done.stdout) and re.search(r"A rank's peak: [56]\.", done.stdout)
