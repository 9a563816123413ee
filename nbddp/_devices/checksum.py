"""Tells whether a device's bytes changed, without bringing them to the CPU.

`torch.hash_tensor` misses swapped values, and a tensor's version misses writes through `.data` and by fused kernels.
Here each row of 32-bit words becomes its dot product with fixed random 64-bit weights, and the same is done to the
products until a few bytes are left. A changed row keeps its product with a chance of 2**-32 at most.
"""

from __future__ import annotations

import ctypes
import functools
import random

import torch
import xxhash

from nbddp._devices import accelerator, copies
from nbddp._devices.accelerator import CPU

_ROW = 1024  # words
_FEW = 64  # bytes, which are hashed on the CPU
_MOST_ROWS = 8192  # at once; their products take 64 MiB
_FIRST_PROBE = 4096  # bytes


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    source = random.Random(0)
    with torch.inference_mode(False):
        return torch.tensor([source.randrange(-(2**63), 2**63) | 1 for _ in range(_ROW)], device=CPU).to(device)


def of(data: torch.Tensor) -> int:
    """Of flat bytes. Equal bytes on the same kind of device give the same on every rank."""
    if data.is_cpu:
        return xxhash.xxh3_128_intdigest(
            (ctypes.c_char * len(data)).from_address(data.data_ptr()) if len(data) else b""
        )
    hasher = xxhash.xxh3_128(seed=len(data))
    data = data.clone() if data.storage_offset() % 4 else data
    if odd := len(data) % 4:
        hasher.update(bytes(data[-odd:].tolist()))
        data = data[:-odd]
    while len(data) > _FEW:
        data = _products(data.view(torch.int32)).view(torch.uint8)
    hasher.update(bytes(data.tolist()))
    return hasher.intdigest()


def _products(words: torch.Tensor) -> torch.Tensor:
    weights, whole = _weights(words.device), len(words) // _ROW * _ROW
    parts = list(words[:whole].view(-1, _ROW).split(_rows_at_once(words))) if whole else []
    sums = [(rows * weights).sum(1) for rows in parts]
    if whole < len(words):
        sums.append((words[whole:] * weights[: len(words) - whole]).sum(0, keepdim=True))
    return torch.cat(sums) if len(sums) > 1 else sums[0]


def _rows_at_once(words: torch.Tensor) -> int:
    """Their products take under a hundredth of what is on the device, so that they raise no peak."""
    if len(words) < 4 * _ROW:
        return 4
    return max(4, min(_MOST_ROWS, accelerator.allocated(words.device) // (128 * 8 * _ROW)))


def is_copy(on_device: torch.UntypedStorage, on_cpu: torch.UntypedStorage) -> bool:
    """Whether they hold the same bytes. They are compared on the device, and trained weights differ at once."""
    ours, theirs, start, size = copies.as_bytes(on_device), copies.as_bytes(on_cpu), 0, _FIRST_PROBE
    while start < len(ours):
        part = torch.empty(min(size, len(ours) - start), dtype=torch.uint8, device=ours.device)
        rest = theirs[start:]
        copies.write(part.untyped_storage(), lambda chunk, at: chunk.copy_(rest[at : at + len(chunk)]))  # noqa: B023
        if not torch.equal(part, ours[start : start + size]):
            return False
        start, size = start + size, 4 * _ROW * _rows_at_once(ours)
    return True
