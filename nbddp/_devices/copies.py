"""Copies between a device and the CPU, in chunks through one pinned buffer.

A copy to ordinary memory is several times slower than one to pinned memory, and pinning a new buffer for each would
cost more than the copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from nbddp._devices import accelerator
from nbddp._devices.accelerator import CPU

_CHUNK = 16 << 20  # bytes
_idle: list[torch.Tensor] = []  # the buffer; a copy that finds it in use by another thread makes its own
bytes_to_cpu = 0  # so far, for the doctor


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def pinned(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = torch.empty(count, dtype=dtype, device=CPU)
        if accelerator.traits().pins_memory:
            with contextlib.suppress(RuntimeError), accelerator.using(device):  # the system may allow no more
                return tensor.pin_memory()
        return tensor


@contextlib.contextmanager
def _buffer(device: torch.device) -> Iterator[torch.Tensor]:
    try:
        buffer = _idle.pop()
    except IndexError:
        buffer = pinned(_CHUNK, torch.uint8, device)
    try:
        yield buffer
    finally:
        _idle[:] = [buffer]


def read(storage: torch.UntypedStorage) -> Iterator[torch.Tensor]:
    """A device's bytes, on the CPU. Each chunk is valid until the next is drawn."""
    return _read(as_bytes(storage))


def _read(source: torch.Tensor) -> Iterator[torch.Tensor]:
    global bytes_to_cpu
    with _buffer(source.device) as buffer:
        for part in source.split(_CHUNK):
            bytes_to_cpu += len(part)
            yield buffer[: len(part)].copy_(part)


def write(storage: torch.UntypedStorage, fill: Callable[[torch.Tensor, int], object]) -> None:
    """`fill` puts the bytes from an offset into a chunk on the CPU."""
    with _buffer(storage.device) as buffer:
        for number, part in enumerate(as_bytes(storage).split(_CHUNK)):
            fill(buffer[: len(part)], number * _CHUNK)
            part.copy_(buffer[: len(part)])


def moved(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    source = as_bytes(storage)
    if device == CPU:
        return to_cpu(source).untyped_storage()
    if storage.device != CPU:
        return source.to(device).untyped_storage()
    target = torch.empty_like(source, device=device).untyped_storage()
    write(target, lambda chunk, offset: chunk.copy_(source[offset : offset + len(chunk)]))
    return target


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """As `tensor.detach().cpu()`."""
    tensor = tensor.detach()
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or not accelerator.is_device(tensor.device) or tensor.is_quantized or not tensor.numel():
        return tensor if tensor.is_meta else tensor.cpu()
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return tensor.cpu()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    for part, chunk in zip(flat_bytes(copy).split(_CHUNK), _read(flat_bytes(tensor)), strict=True):
        part.copy_(chunk)
    return copy


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a contiguous tensor."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return as_bytes(tensor.untyped_storage())[start : start + tensor.nbytes]


class Copied:
    """Copies to the CPU in which tied weights stay one tensor."""

    def __init__(self) -> None:
        self._done: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}  # with the source, whose address is the key

    def to_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or not accelerator.is_device(tensor.device):
            return to_cpu(tensor)
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._done:
            self._done[key] = tensor, to_cpu(tensor)
        return self._done[key][1]
