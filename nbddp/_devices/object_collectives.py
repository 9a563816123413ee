"""Collectives on any objects, in which what was on the sender's device arrives on the receiver's own.

Plain pickle would put it on the sender's, and so start a context on every GPU in every rank.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, copies


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.device and accelerator.is_device(obj) and obj.index is not None:
            return accelerator.current, ()
        if not isinstance(obj, torch.Tensor) or not accelerator.is_device(obj.device):
            return NotImplemented
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its parts come by here
            return NotImplemented
        data = (
            obj.detach() if type(obj) in (torch.Tensor, torch.nn.Parameter) else obj.detach().as_subclass(torch.Tensor)
        )
        return _on_own_device, (copies.to_cpu(data), type(obj), obj.is_leaf and obj.requires_grad, vars(obj))


def _on_own_device(data: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool, attributes: Any) -> torch.Tensor:
    tensor = data.to(accelerator.current())
    if cls is not torch.Tensor:
        tensor = torch.nn.Parameter(tensor, False) if cls is torch.nn.Parameter else tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


class _Packed:
    """Unpickles as the object."""

    def __init__(self, obj: Any) -> None:
        _Pickler(file := io.BytesIO()).dump(obj)
        self._bytes = file.getvalue()

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self._bytes,)


def broadcast(obj: Any, source: int = 0) -> Any:
    is_source = dist.get_rank() == source
    box = [_Packed(obj) if is_source else None]
    dist.broadcast_object_list(box, src=source)
    return obj if is_source else box[0]


def gather(obj: Any) -> list[Any]:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, _Packed(obj))
    return parts
