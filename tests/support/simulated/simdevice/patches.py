"""What a backend written in Python cannot tell torch's C++ side."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.utils._device import DeviceContext

from simdevice.memory import (
    _C,
    _SIZE,
    _follow,
    _host_storage,
    _index,
    _on_device,
)
from simdevice.module import _current_device, _exchange_device, _memory_stats, _reset_peak, _set_device, sim


def _is_sim(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == "sim"


def _with_index(function: Callable[..., Any]) -> Callable[..., Any]:
    """C++ takes a bare "sim" for device 0, whichever is current."""

    def indexed(value: Any) -> Any:
        return torch.device("sim", _index(value)) if _is_sim(value) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(indexed, args), **{name: indexed(value) for name, value in kwargs.items()})

    return call


def _patch() -> None:
    # torch.accelerator calls these. In C++ there is one device and no allocator.
    for name, function in {
        "getDeviceIndex": _current_device,
        "setDeviceIndex": _set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "synchronizeDevice": sim.synchronize,
        "isAllocatorInitialized": sim.is_initialized,
        "emptyCache": sim.empty_cache,
        "getDeviceStats": _memory_stats,
        "resetPeakStats": _reset_peak,
        "getMemoryInfo": sim.mem_get_info,
    }.items():
        setattr(_C, f"_accelerator_{name}", function)

    makers = {getattr(torch, name): _with_index(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")}
    vars(torch).update({maker.__name__: maker for maker in makers.values()})
    default, backward = DeviceContext.__torch_function__, torch.autograd._engine_run_backward

    def new_storage(cls: Any, *args: Any, **kwargs: Any) -> UntypedStorage:
        if _is_sim(device := kwargs.get("device")):
            return _on_device(UntypedStorage(*args), _index(device))
        return _C.StorageBase.__new__(cls, *args, **kwargs)

    def resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
        if not _is_sim(storage.device):
            return _C.StorageBase.resize_(storage, size)
        _host_storage(storage).resize_(size)
        _follow(storage)
        return storage

    def pin(tensor: Tensor, device: Any = None) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
        (copy := tensor.clone()).untyped_storage()._is_pinned = True
        return copy

    def backward_here(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):  # the engine has a thread for device 0 only
            return backward(*args, **kwargs)

    for owner, name, function in [
        (Tensor, "to", _with_index(Tensor.to)),
        (Tensor, "pin_memory", pin),
        (DeviceContext, "__torch_function__", lambda mode, f, *rest: default(mode, makers.get(f, f), *rest)),
        (UntypedStorage, "__new__", staticmethod(new_storage)),
        (UntypedStorage, "resize_", resize_storage),
        (torch.autograd, "_engine_run_backward", backward_here),
    ]:
        setattr(owner, name, function)
    dist.Backend.default_device_backend_map["sim"] = "gloo"
    dist.Backend.backend_capability["gloo"].append("sim")


def _make_guard_native() -> None:
    """torch's guard for a Python backend asks Python for its device type, where an exception aborts the process.

    A pending signal or a failing backward hook is enough. The guard's methods that ask all answer "PrivateUse1, device
    0, stream 0", so they are replaced by three instructions that do.
    """
    code = mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("b814000000 31d2 c3"))  # mov eax, 20; xor edx, edx; ret
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")  # by device type
    methods = ctypes.c_void_p.from_address(guards[20])  # a C++ object begins with the address of its method table
    table = (ctypes.c_void_p * 64).from_buffer_copy(ctypes.string_at(methods.value - 16, 8 * 64))  # with its header
    for slot in (0, 1, 2, 5, 6, 7, 8, 9):  # those that return a type, device or stream in DeviceGuardImplInterface.h
        table[2 + slot] = ctypes.addressof(ctypes.c_char.from_buffer(code))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, table)))  # C++ may use them after this module is gone
    methods.value = ctypes.addressof(table) + 16
