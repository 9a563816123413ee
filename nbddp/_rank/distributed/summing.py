"""The sum of a tensor over the ranks, which autograd follows to any order."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from nbddp._devices import backends


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.to(backends.device_for(tensor.device), copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.device)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return all_reduce(gradients[0])


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    total: torch.Tensor = _AllReduce.apply(tensor)
    return total
