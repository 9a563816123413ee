"""Tensors and arrays, taken apart into a `Memory` and a description of the view, and put together again."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from typing import Any, NamedTuple

import torch

from nbddp._compat import internals
from nbddp._transfer.memory.buffers import CPU, Memory

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NO_DISPATCH = torch.Tensor.__torch_dispatch__

# Subclasses and a default device must not interfere.
plain_torch = internals.find(torch, "_C.DisableTorchFunction", contextlib.nullcontext)


class View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool
    neg: bool
    meta: bool


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a plain view of one storage."""
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        return False
    with plain_torch():
        return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def take_apart(tensor: torch.Tensor) -> tuple[Memory | None, View, bool, torch.Tensor | None]:
    """The memory, the view, `requires_grad` and the gradient. An autograd graph stays behind."""
    with plain_torch():
        storage = tensor.untyped_storage()
        meta = tensor.is_meta
        if not meta and not storage.nbytes() and tensor.numel():
            raise ValueError("its storage was freed, as FSDP does with a parameter that it has sharded")
        memory = Memory.of(storage) if storage.nbytes() and not meta else None
        shape, offset = tuple(torch.Tensor.size(tensor)), int(tensor.storage_offset())
        view = View(tensor.dtype, shape, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg(), meta)
        leaf = tensor.is_leaf
        return memory, view, leaf and tensor.requires_grad, tensor.grad if leaf else None


def view_onto(memory: Memory | None, view: View, device: torch.device = CPU) -> torch.Tensor:
    """A plain tensor. `device` is for one without memory."""
    if memory is None:
        where = "meta" if view.meta else device
        return torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=where)
    tensor = torch.empty(0, dtype=view.dtype, device=memory.device)
    tensor.set_(memory.storage(), view.offset, view.shape, view.stride)
    if view.conj:
        tensor = tensor.conj()
    if view.neg:
        tensor = internals.find(tensor, "_neg_view", tensor.neg)()
    return tensor.detach() if view.conj or view.neg else tensor


def hooks_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The very dicts, from which a handle removes its hook."""
    with plain_torch():
        return {name: hooks for name in HOOKS if (hooks := internals.find(tensor, name)) and tensor.is_leaf}


def finish_tensor(tensor: torch.Tensor, state: tuple[Any, dict[str, Any], dict[str, Any]]) -> None:
    grad, attributes, hooks = state
    vars(tensor).update(attributes)
    with plain_torch():
        if grad is not None:
            _give_grad(tensor, grad.to(tensor.device))
            _keep_together(tensor)
        for name, functions in hooks.items():
            if internals.find(tensor, name) is not functions:
                setattr(tensor, name, functions)


def _give_grad(tensor: torch.Tensor, grad: torch.Tensor) -> None:
    """After `model.double()` the gradient's own update may still be to come, and torch refuses one that differs."""
    if not is_dense(grad) or (grad.dtype, grad.shape) == (tensor.dtype, tensor.shape):
        tensor.grad = grad
        return
    values, grad.data = grad.data, tensor.new_empty(()).expand(tensor.shape)
    tensor.grad = grad
    grad.data = values


def _keep_together(tensor: Any) -> None:
    """A gradient that came from a device goes back to one only if its tensor does."""
    if tensor.is_cpu and is_dense(tensor.grad):
        own, gradients = take_apart(tensor)[0], take_apart(tensor.grad)[0]
        if own is not None and gradients is not None and gradients.belongs_on_gpu and not own.belongs_on_gpu:
            gradients.note_from_gpu(False)


def reduce_sparse(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Torch's own way keeps each loaded sparse tensor in a global list until the next `torch.load`."""
    if type(tensor) is not torch.Tensor:
        return None
    data, layout = tensor.detach(), tensor.layout
    if layout is torch.sparse_coo:
        indices, values = internals.find(data, "_indices"), internals.find(data, "_values")
        data = data if indices and values else data.coalesce()
        parts = [indices(), values()] if indices and values else [data.indices(), data.values()]
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [data.crow_indices(), data.col_indices(), data.values()]
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [data.ccol_indices(), data.row_indices(), data.values()]
    else:
        return None
    coalesced = layout is torch.sparse_coo and data.is_coalesced()
    return _sparse, (parts, tuple(data.shape), layout, coalesced, tensor.is_leaf and tensor.requires_grad)


def _sparse(
    parts: list[torch.Tensor], shape: tuple[int, ...], layout: torch.layout, coalesced: bool, grad: bool
) -> torch.Tensor:
    shared: dict[str, Any] = {"device": parts[-1].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, **shared)
    else:
        tensor = torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], shape, layout=layout, **shared)
    return tensor.requires_grad_(grad)


def is_array_type(cls: type) -> bool:
    return cls.__name__ == "ndarray" and cls is getattr(sys.modules.get("numpy"), "ndarray", None)


def _root_of(array: Any) -> Any:
    """The outermost array under a view. `as_strided` puts an object that is no array in between."""
    ndarray = sys.modules["numpy"].ndarray
    root = link = array
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, ndarray):
            root = link
    return root


def take_array_apart(array: Any) -> tuple[Memory, tuple[Any, ...]] | None:
    """The memory and the view, or None for an array that NumPy's own pickling must handle."""
    parts = _array_parts(array)
    return None if parts is None or _is_on_a_device_elsewhere(parts[0]) else parts


def views_device_memory(array: Any) -> bool:
    """As `preds.numpy()` does, where the ranks have `preds` on a device. It goes to them as a copy."""
    return (parts := _array_parts(array)) is not None and _is_on_a_device_elsewhere(parts[0])


def _is_on_a_device_elsewhere(memory: Memory) -> bool:
    return memory.belongs_on_gpu or memory.moved_on_ranks


def _array_parts(array: Any) -> tuple[Memory, tuple[Any, ...]] | None:
    if array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
        return None
    root = _root_of(array)
    if isinstance(root.base, torch.Tensor):
        memory = Memory.of(root.base.untyped_storage())
    elif isinstance(root.base, mmap.mmap) and array.nbytes < root.nbytes:
        return None  # the rest of the file may be far larger than memory
    elif root.flags.forc and not root.dtype.hasobject:
        memory = Memory.of(root.view(type=type(array)) if type(root) is not type(array) else root)
    else:
        return None
    offset = array.ctypes.data - memory.pointer
    return memory, (array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def array_onto(memory: Memory, view: tuple[Any, ...]) -> Any:
    import numpy

    shape, dtype, offset, strides, writeable = view
    array = numpy.ndarray(shape, dtype, memory.array(), offset, strides)
    array.flags.writeable = writeable and array.flags.writeable
    return array


def reduce_memmap(array: Any) -> tuple[Any, ...] | None:
    """A `numpy.memmap` goes as the name of its file, which may be far larger than memory."""
    root = _root_of(array)
    if not isinstance(root.base, mmap.mmap) or array.filename is None or array.mode == "c" or not array.size:
        return None
    if _maps_another_file(root.base, str(array.filename)):
        return None
    view = (array.shape, array.dtype, array.ctypes.data - root.ctypes.data, array.strides)
    return _memmap, (str(array.filename), "r" if array.mode == "r" else "r+", root.offset, root.nbytes, view)


def _maps_another_file(mapping: mmap.mmap, filename: str) -> bool:
    """Whether its file has been deleted, replaced or moved since it was opened."""
    start = sys.modules["numpy"].frombuffer(mapping, "u1").ctypes.data
    try:
        mapped = os.readlink(
            f"/proc/self/map_files/{start:x}-{start + -(-len(mapping) // mmap.PAGESIZE) * mmap.PAGESIZE:x}"
        )
    except OSError:  # not Linux
        return not os.path.exists(filename)
    return mapped != os.path.realpath(filename)


def _memmap(filename: str, mode: Any, start: int, nbytes: int, view: tuple[Any, ...]) -> Any:
    import numpy

    root = numpy.memmap(filename, "u1", mode, start, (nbytes,))
    shape, dtype, offset, strides = view
    array = numpy.ndarray.__new__(numpy.memmap, shape, dtype, root, offset, strides)
    vars(array).update(vars(root))
    return array
