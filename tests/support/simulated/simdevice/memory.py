"""A device storage is CPU memory under another label. This counts it, and the copies of it."""

import ctypes
import functools
import mmap
import operator
import os
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from simdevice import faults

_C: Any = torch._C
_aten = torch.ops.aten
_CPU = torch.device("cpu")
_AS_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)

# The counters: those of `Stats`, then (held, peak) for each device.

_TO_HOST, _TO_DEVICE, _HELD, _PEAK, _UNPINNED = range(5)
_SIZE = mmap.PAGESIZE
_counts = [memoryview(bytearray(_SIZE)).cast("q")]  # replaced at first use and in a forked child
_state = types.SimpleNamespace(used=False, bad_fork=False, seeds={}, generators={})
_thread = threading.local()  # as with CUDA, each thread starts on device 0


class Stats(NamedTuple):
    """Bytes, over all devices of one process."""

    to_host: int
    to_device: int
    held: int
    peak: int
    unpinned: int  # of the traffic, what came from or went to ordinary memory


def _mapped(pid: int, mode: str) -> memoryview:
    with Path(os.environ["SIM_STATS_DIR"], str(pid)).open(mode) as file:
        file.truncate(_SIZE)
        return memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("q")


def stats(pid: int | None = None, *, reset: bool = False) -> Stats:
    """This process's counters, or under SIM_STATS_DIR another's, alive or not. `reset` restarts traffic and peak."""
    try:
        counts = _counts[0] if pid in (None, os.getpid()) else _mapped(pid, "r+b")
    except FileNotFoundError:  # it has not used the device
        return Stats(0, 0, 0, 0, 0)
    found = Stats(*counts[:5])
    if reset:
        counts[_TO_HOST], counts[_TO_DEVICE], counts[_UNPINNED], counts[_PEAK] = 0, 0, 0, counts[_HELD]
    return found


def _use() -> None:
    faults.check()
    if _state.bad_fork:
        raise RuntimeError("Cannot re-initialize sim in forked subprocess. Use the 'spawn' start method.")
    if not _state.used:
        if folder := os.environ.get("SIM_STATS_DIR"):
            os.makedirs(folder, exist_ok=True)
            _counts[0] = _mapped(os.getpid(), "w+b")
        _state.used = True


def _forked() -> None:
    _state.bad_fork, _state.used = _state.bad_fork or _state.used, False
    _counts[0] = memoryview(bytearray(_counts[0])).cast("q")


def device_count() -> int:
    return int(os.environ.get("SIM_DEVICES", "2"))


def _index(device: Any = None) -> int:
    """The index that a device, a name, a number or None stands for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = getattr(_thread, "index", 0) if index is None else index
    if not 0 <= index < device_count():
        raise RuntimeError(f"sim error: invalid device ordinal {index}")
    return index


def _slot(device: Any) -> int:
    return 5 + 2 * _index(device)


def _capacity() -> int:
    return int(os.environ.get("SIM_MEMORY") or 1 << 40)


def held_by_others(device: Any) -> int:
    """With SIM_MEMORY and SIM_STATS_DIR, live processes share a device's memory, as they do a GPU's."""
    if not os.environ.get("SIM_MEMORY") or not os.path.isdir(folder := os.environ.get("SIM_STATS_DIR", "")):
        return 0
    others = [pid for pid in map(int, os.listdir(folder)) if pid != os.getpid() and _is_alive(pid)]
    return sum(_mapped(pid, "r+b")[_slot(device)] for pid in others)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _add_later(slot: int, amount: int) -> Any:
    """An iterator whose one step is `_counts[0][slot] += amount`, with no Python code to interrupt."""
    total = map(operator.add, map(operator.getitem, _counts, [slot]), [amount])
    return map(operator.setitem, _counts, [slot], total)


class _Block:
    """The CPU memory under a device storage. It is counted for as long as that storage lives."""

    __del__ = property(operator.attrgetter("release"))  # a method would swallow a KeyboardInterrupt that fell into it
    release: Callable[[], Any] = tuple

    def __init__(self, host: UntypedStorage, index: int) -> None:
        self.host, size, counts, slots = host, host.nbytes(), _counts[0], (_HELD, _slot(index))
        if size and counts[slots[1]] + held_by_others(index) + size > _capacity():
            raise torch.OutOfMemoryError(
                f"sim out of memory. Tried to allocate {size} bytes. "
                f"Device {index} has a capacity of {_capacity()}, of which {counts[slots[1]]} are allocated."
            )
        release = functools.partial(list, zip(*(_add_later(slot, -size) for slot in slots), strict=True))
        arm = map(setattr, [self], ["release"], [release])  # in one step with the counting, or an interrupt parts them
        list(zip(arm, *(_add_later(slot, size) for slot in slots), strict=True))
        for slot in slots:
            counts[slot + 1] = max(counts[slot : slot + 2])


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(host: Tensor, index: int) -> Tensor:
    """A DLPack tensor begins with its address, device type and device index. Type 12 is torch's PrivateUse1."""
    capsule = _C._to_dlpack(host)
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = [12, index]
    return _C._from_dlpack(capsule)


def _place(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Make `tensor` the same view of `storage` as `like` is of its own."""
    view = like.storage_offset(), like.shape, like.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_AS_CPU, tensor, storage, *view)
    _C._set_conj(tensor, like.is_conj())
    _C._set_neg(tensor, like.is_neg())
    return tensor


def _on_device(host: UntypedStorage, index: int) -> UntypedStorage:
    _use()
    with _C.DisableTorchFunction():
        storage = _relabel(torch.empty(0, dtype=torch.uint8).set_(host), index).untyped_storage()
    storage._block = _Block(host, index)  # torch keeps a storage's attributes for as long as any tensor has it
    return storage


def _host_storage(storage: UntypedStorage) -> UntypedStorage:
    if hasattr(storage, "_block"):
        return storage._block.host
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())  # made by from_blob


def _follow(storage: UntypedStorage) -> None:
    """Point a device storage at its CPU memory again, if that was resized."""
    host, index = _host_storage(storage), storage.device.index
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        storage._swap_data_ptr_(_on_device(UntypedStorage(0), index))  # it swaps only with an empty one
        storage._swap_data_ptr_(_C._construct_storage_from_data_pointer(host.data_ptr(), storage.device, host.nbytes()))
        del storage._block
        storage._block = _Block(host, index)


def _host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    return _place(torch.empty(0, dtype=tensor.dtype), _host_storage(tensor.untyped_storage()), tensor)
