"""Collectives on any objects, which are signed, and in which what was on the sender's device arrives on the receiver's.

torch's own unpickle whatever arrives. They also leave a tensor on its sender's device, and so start a context on every
GPU in every rank.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends, copies
from nbddp._security import plain_data, signing


class Pickler(plain_data.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.device and accelerator.is_device(obj) and obj.index is not None:
            return _own_device, ()
        if not isinstance(obj, torch.Tensor) or not accelerator.is_device(obj.device):
            return super().reducer_override(obj)
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its parts come by here
            return NotImplemented
        data = (
            obj.detach() if type(obj) in (torch.Tensor, torch.nn.Parameter) else obj.detach().as_subclass(torch.Tensor)
        )
        cls = None if type(obj) is torch.Tensor else type(obj)  # plain data names no class
        return _on_own_device, (copies.to_cpu(data), cls, obj.is_leaf and obj.requires_grad, vars(obj))


def _own_device() -> torch.device:
    return accelerator.current()


def _on_own_device(
    data: torch.Tensor, cls: type[torch.Tensor] | None, requires_grad: bool, attributes: Any
) -> torch.Tensor:
    tensor = data.to(accelerator.current())
    if cls is not None:
        tensor = torch.nn.Parameter(tensor, False) if cls is torch.nn.Parameter else tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _to_wire(content: bytearray) -> torch.Tensor:
    """On the CPU this shares the content's memory."""
    return torch.frombuffer(content, dtype=torch.uint8).to(backends.device_for(accelerator.CPU))


def _from_wire(received: torch.Tensor, rank: int) -> Any:
    content = bytearray(len(received))
    torch.frombuffer(content, dtype=torch.uint8).copy_(received)
    return signing.loads(content, f"rank {rank}")


def _length(content: bytearray) -> torch.Tensor:
    return torch.tensor([len(content)], device=backends.device_for(accelerator.CPU))


def broadcast(obj: Any, source: int = 0) -> Any:
    is_source = dist.get_rank() == source
    content = signing.dumps(obj, Pickler) if is_source else bytearray()
    dist.broadcast(length := _length(content), source)
    wire = _to_wire(content) if is_source else length.new_empty(int(length), dtype=torch.uint8)
    dist.broadcast(wire, source)
    return obj if is_source else _from_wire(wire, source)


def gather(obj: Any) -> list[Any]:
    content = signing.dumps(obj, Pickler)
    own_length = _length(content)
    gathered = [torch.empty_like(own_length) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own_length)
    lengths = torch.cat(gathered).tolist()
    own = _to_wire(content.ljust(max(lengths), b"\0"))
    parts = [torch.empty_like(own) for _ in lengths]
    dist.all_gather(parts, own)
    return [_from_wire(parts[rank][:length], rank) for rank, length in enumerate(lengths)]
