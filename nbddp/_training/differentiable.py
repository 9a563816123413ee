"""Collectives on tensors that autograd goes through.

Each rank gets the sum of all ranks' gradients for its part. DDP then averages the parameters' gradients, so a loss that
every rank computes over the gathered rows has the gradient that it has in one process.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends
from nbddp._rank.distributed import summing


class Outline(NamedTuple):
    """What the other ranks must know of a tensor before it comes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_device: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Outline:
        return cls(tuple(tensor.shape), tensor.dtype, accelerator.is_device(tensor.device))


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, flat: torch.Tensor) -> torch.Tensor:
        own = flat.to(backends.device_for(flat.device))
        rows = own.new_empty(dist.get_world_size(), len(flat))
        dist.all_gather(list(rows), own)
        return rows.to(flat.device)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return summing.all_reduce(gradients[0])[dist.get_rank()]


def all_gather(own: Sequence[torch.Tensor], outlines: Sequence[Sequence[Outline]]) -> list[list[torch.Tensor]]:
    """Every rank's tensors, by rank. They may differ in number and in shape."""
    found: list[dict[int, torch.Tensor]] = [{} for _ in outlines]
    for sort in dict.fromkeys(each[1:] for rank in outlines for each in rank):
        dtype, is_on_device = sort
        places = [[at for at, each in enumerate(rank) if each[1:] == sort] for rank in outlines]
        sizes = [[math.prod(rank[at].shape) for at in chosen] for rank, chosen in zip(outlines, places, strict=True)]
        longest, device = max(map(sum, sizes)), accelerator.current() if is_on_device else accelerator.CPU
        # It needs a gradient, so that a rank with no tensor still takes part in the backward pass.
        padding = torch.zeros(longest - sum(sizes[dist.get_rank()]), dtype=dtype, device=device, requires_grad=True)
        with torch.enable_grad():
            rows = _AllGather.apply(torch.cat([*(own[at].reshape(-1) for at in places[dist.get_rank()]), padding]))
            for rank, chosen in enumerate(places):
                start = 0
                for at, size in zip(chosen, sizes[rank], strict=True):
                    found[rank][at] = rows[rank, start : start + size].view(outlines[rank][at].shape)
                    start += size
    return [[rank[at] for at in sorted(rank)] for rank in found]
