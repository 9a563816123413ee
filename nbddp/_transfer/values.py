"""The serializer of the values that ranks give without the object table: stored return values and a map's results.

Classes go by name where they can, so that the reader's own are used, and models go without nbddp's or torch's wrappers.
"""

from __future__ import annotations

import ctypes
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

import cloudpickle
import torch
from torch import nn

from nbddp._devices import copies
from nbddp._transfer import state_dicts
from nbddp._transfer.pickling import wrappers


class _ByName(pickle.Pickler):
    inlines_tensors = False  # torch.save has its own way

    def reducer_override(self, obj: Any) -> Any:
        return _reduce(obj, self.inlines_tensors)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """For what plain pickle refuses, such as a lambda."""

    inlines_tensors = False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _is_the_notebooks(obj):
            return NotImplemented  # by value, it would overwrite the notebook's
        reduced = _reduce(obj, self.inlines_tensors)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _is_the_notebooks(cls: type) -> bool:
    try:
        return operator.attrgetter(cls.__qualname__)(sys.modules["__main__"]) is cls and cls.__module__ == "__main__"
    except AttributeError:
        return False


def save(value: Any, file: BinaryIO) -> None:
    """Write a file for `torch.load`, which names nothing of nbddp's."""

    def write(pickler: Any) -> None:
        module = types.ModuleType("pickle")
        vars(module).update(vars(pickle), Pickler=pickler)
        torch.save(value, file, pickle_module=module)

    _write_either_way(file, write)


def dumps(value: Any) -> bytes:
    """Give bytes for `pickle.loads`. Tensors arrive on the CPU, without the rest of a storage that they view."""
    file = io.BytesIO()

    def write(kind: Any) -> None:
        pickler = kind(file, pickle.HIGHEST_PROTOCOL)
        pickler.inlines_tensors = True
        pickler.dump(value)

    _write_either_way(file, write)
    return file.getvalue()


def dumps_error(error: Exception) -> bytes:
    """Give bytes whose loading raises this error."""
    try:
        pickle.loads(packed := dumps(error))
    except Exception:
        packed = dumps(TypeError("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])))
    return pickle.dumps(_Raises(packed))


class _Raises:
    def __init__(self, error: bytes) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._error,)


def _raise(error: bytes) -> NoReturn:
    raise pickle.loads(error)


def _write_either_way(file: BinaryIO, write: Callable[[Any], None]) -> None:
    try:
        write(_ByName)
    except (pickle.PicklingError, AttributeError):
        file.seek(0)
        file.truncate()
        write(_ByValue)


def _reduce(obj: Any, inlines_tensors: bool) -> Any:
    if isinstance(obj, nn.Module):
        if (inner := wrappers.unwrap(obj)) is not obj:
            return operator.getitem, ((inner,), 0)
        cls, state = wrappers.bare_state(obj)
        return NotImplemented if cls is type(obj) else (object.__new__, (cls,), state)
    if isinstance(obj, torch.Tensor) and (whole := state_dicts.filled(obj)) is not obj:
        whole = nn.Parameter(whole, obj.requires_grad) if isinstance(obj, nn.Parameter) else whole
        return whole.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if not inlines_tensors or not isinstance(obj, torch.Tensor) or isinstance(obj, nn.Parameter):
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
