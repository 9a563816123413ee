"""The parts of the device layer that need no kernel."""

import os
import random
import shutil
import subprocess
import sys

import accelerator
import pytest
import torch
from kernels import ROOT

from nbddp._devices import checksum, nccl
from nbddp._kernel.returns import remote_errors


def on_a_device(data):
    """The arithmetic is the same on any device, so the CPU stands in."""
    while len(data) > 64:
        data = checksum._products(data.view(torch.int32)).view(torch.uint8)
    return data.tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("length", [68, 1024, 5000, 1 << 20])
def test_the_checksum_sees_swaps_signs_and_single_bits(dtype, length):
    source, values = random.Random(length), (torch.arange(length) % 251 + 1).to(dtype)
    changed = [values.flip(0), values.roll(length // 4), -values]
    for _ in range(20):
        swapped, flipped = values.clone(), values.clone()
        one = source.randrange(length)
        other = (one + source.choice([1, 2, 1024, 4096])) % length
        swapped[[one, other]] = values[[other, one]]
        flipped.view(torch.uint8)[source.randrange(values.nbytes)] ^= 1 << source.randrange(8)
        changed += [swapped, flipped]
    first = on_a_device(values.view(torch.uint8))
    assert all((on_a_device(each.view(torch.uint8)) == first) == torch.equal(each, values) for each in changed)


def test_the_checksum_does_not_depend_on_the_size_of_its_chunks(monkeypatch):
    data = torch.randint(256, (1_000_004,), dtype=torch.uint8)
    expected = on_a_device(data)
    monkeypatch.setattr(checksum.accelerator, "allocated", lambda _: 1 << 40)
    assert on_a_device(data) == expected


def test_with_dockers_dev_shm_nccl_uses_sockets(monkeypatch):
    usage = shutil.disk_usage("/dev/shm")
    for free, expected in ((64 << 20, [{"NCCL_SHM_DISABLE": "1"}]), (8 << 30, [])):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(free=free))
        assert [each.env for each in nccl.workarounds(["0", "1"])] == expected and not nccl.workarounds(["0"])


def test_nccls_error_about_dev_shm_does_not_blame_the_loader():
    advice = remote_errors._advice_on("Error while creating shared memory segment /dev/shm/nccl-Xk2 (size 9637888)")
    assert "NCCL_SHM_DISABLE" in advice and "loader" not in advice


@pytest.mark.parametrize(
    ("name", "driver", "expected"),
    [
        ("GeForce RTX 4090", "535.104.05", True),
        ("GeForce RTX 4090", "550.40.07", False),
        ("Tesla T4", "535.104.05", False),
    ],
)
def test_rtx_40_cards_with_an_old_driver_get_no_peer_to_peer(tmp_path, name, driver, expected):
    library = ["-Wl,-soname,libnvidia-ml.so.1", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", *library, ROOT / "tests" / "support" / "stub_driver.c"], check=True, timeout=60
    )
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "STUB_GPU_NAME": name, "STUB_DRIVER_VERSION": driver}
    code = "from nbddp._devices import nccl; print([each.env for each in nccl.workarounds(['0', '1'])])"
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=60, check=True)
    assert ("{'NCCL_P2P_DISABLE': '1', 'NCCL_IB_DISABLE': '1'}" in done.stdout) == expected


def test_only_the_device_layer_names_a_kind_of_accelerator():
    package = ROOT / "nbddp"
    sources = [path for path in package.rglob("*.py") if "_devices" not in path.parts]
    words = ('"cuda', "torch.cuda", ".is_cuda", '"nccl"', '"xpu"', '"mps"', "pynvml")
    assert sources and not [(path.name, word) for path in sources for word in words if word in path.read_text()]


@pytest.mark.slow
@pytest.mark.gpu(simulated=True)
def test_the_simulated_device_itself():
    done = subprocess.run(
        [sys.executable, accelerator.SIMULATED / "check.py"], capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stdout + done.stderr
