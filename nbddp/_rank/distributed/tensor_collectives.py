"""Collectives on parameters and their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbddp._compat import internals
from nbddp._devices import accelerator, backends, copies

_BUCKET = 25 << 20  # bytes, as in DDP


def count() -> int:
    """How many collectives this rank has begun, in all groups. 0 if torch does not tell."""
    total = 0
    for group in list(internals.find(distributed_c10d, "_world.pg_names", ())):
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            total += internals.find(group, "_get_sequence_number_for_group", int)()
    return total


def broadcast_values(tensors: Iterable[torch.Tensor], source: int = 0) -> None:
    if dist.get_world_size() == 1:
        return
    for tensor in tensors:
        dense = tensor.data.to(backends.device_for(tensor.device)).contiguous()
        dist.broadcast(copies.flat_bytes(dense), src=source)  # as bytes, which every backend takes
        if dense.data_ptr() != tensor.data_ptr():
            tensor.data.copy_(dense)


@torch.no_grad()
def average_gradients(parameters: Sequence[torch.Tensor], wanted: Sequence[bool], group: Any) -> None:
    """Of those parameters that are wanted on any rank. One that has no gradient here counts with zeros."""
    own = [is_wanted and each.grad is not None for each, is_wanted in zip(parameters, wanted, strict=True)]
    flags = torch.tensor(own, dtype=torch.int32, device="cpu").to(backends.device_for(accelerator.CPU))
    dist.all_reduce(flags, group=group)
    # Reading them waits for the device, and tells nothing to a rank that has all.
    chosen = parameters if all(own) else [each for each, n in zip(parameters, flags.tolist(), strict=True) if n]
    for parameter in chosen:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    size = dist.get_world_size(group)
    for bucket in _buckets([each.grad for each in chosen if each.grad is not None]):
        if bucket[0].is_sparse:
            dist.all_reduce(bucket[0].div_(size), group=group)
            continue
        flat = bucket[0].reshape(-1) if len(bucket) == 1 else torch.cat([each.reshape(-1) for each in bucket])
        flat = flat.to(backends.device_for(flat.device)).div_(size)
        dist.all_reduce(flat, group=group)
        for gradient, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            if part.data_ptr() != gradient.data_ptr():
                gradient.copy_(part.view(gradient.shape))


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """A large one is alone in its bucket, where it needs no copy."""
    filling: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    sizes: dict[tuple[torch.device, torch.dtype], int] = {}
    for gradient in gradients:
        if gradient.is_sparse or gradient.nbytes >= _BUCKET:
            yield [gradient]
            continue
        sort = gradient.device, gradient.dtype
        filling.setdefault(sort, []).append(gradient)
        sizes[sort] = sizes.get(sort, 0) + gradient.nbytes
        if sizes[sort] >= _BUCKET:
            del sizes[sort]
            yield filling.pop(sort)
    yield from filling.values()
