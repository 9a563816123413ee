"""The parts of the device layer that need no kernel."""

import random
import subprocess
import sys

import accelerator
import pytest
import torch
from kernels import ROOT

from nbddp._devices import checksum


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
