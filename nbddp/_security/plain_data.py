"""Pickles that can be loaded without trusting their sender: Python's plain data, tensors and NumPy's arrays."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import torch


def _load_storage(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), weights_only=True)


def _load_array(content: bytes, is_scalar: bool) -> Any:
    import numpy

    array = numpy.load(io.BytesIO(content), allow_pickle=False)
    return array[()] if is_scalar else array


_HARMLESS = {
    "builtins": {"bytearray", "complex", "frozenset", "range", "set", "slice"},
    "collections": {"Counter", "OrderedDict", "deque"},
    "torch": {"Size", "device"},
    "torch._utils": {"_rebuild_parameter", "_rebuild_tensor_v2"},
    "nbddp._devices.object_collectives": {"_on_own_device", "_own_device"},
    __name__: {"_load_array"},
}


class Pickler(pickle.Pickler):
    """Writes arrays in NumPy's own format, since their usual pickles can be forged into pointers."""

    def reducer_override(self, obj: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or not (type(obj) is numpy.ndarray or isinstance(obj, (numpy.number, numpy.bool_))):
            return NotImplemented
        if obj.dtype.kind not in "biufcSUmM" or obj.dtype.metadata:
            return NotImplemented
        numpy.save(file := io.BytesIO(), obj, allow_pickle=False)
        return _load_array, (file.getvalue(), type(obj) is not numpy.ndarray)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # torch's own runs any pickle that is inside
            return _load_storage
        if name in _HARMLESS.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")


def loads(content: bytes | memoryview) -> Any:
    """Raises `pickle.UnpicklingError` for anything but plain data."""
    return _Unpickler(io.BytesIO(content)).load()
