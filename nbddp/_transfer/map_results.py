"""The results of `parallel_map`, as bytes. Tensors arrive on the CPU, without the rest of a storage that they view."""

from __future__ import annotations

import ctypes
import io
import pickle
from typing import Any

import cloudpickle
import torch

from nbddp._devices import copies


def _reduce(obj: Any) -> Any:
    if not isinstance(obj, torch.Tensor) or isinstance(obj, torch.nn.Parameter):
        return NotImplemented
    own = obj.detach() if obj.is_cpu else copies.to_cpu(obj.detach())
    if type(own) is not torch.Tensor or own.layout != torch.strided or own.is_quantized or own.is_nested:
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    own = own.resolve_conj().resolve_neg().contiguous()
    return _tensor, (ctypes.string_at(own.data_ptr(), own.nbytes) if own.nbytes else b"", own.dtype, tuple(own.shape))


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class _ByName(pickle.Pickler):
    """The notebook's classes are then its own again."""

    def reducer_override(self, obj: Any) -> Any:
        return _reduce(obj)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<locals>" not in obj.__qualname__:
            return NotImplemented  # by value, it would overwrite the notebook's
        return super().reducer_override(obj) if (reduced := _reduce(obj)) is NotImplemented else reduced


def dumps(results: list[Any]) -> bytes:
    try:
        _ByName(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(results)
    except (pickle.PicklingError, AttributeError):
        _ByValue(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(results)
    return file.getvalue()
