"""Collectives on plain objects. All ranks must call each one, and all get the result."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends, object_collectives
from nbddp._rank.distributed import summing
from nbddp._training import differentiable, ranks
from nbddp._training.batches import map_leaves, map_tensors
from nbddp._training.data import row_order
from nbddp._training.differentiable import Outline
from nbddp._transfer.joining import joined

_T = TypeVar("_T")


def _alone() -> bool:
    return not ranks.join_group() or ranks.team()[1] == 1


def _portable(obj: Any) -> Any:
    # The clone is for views, whose whole storage pickle would take along.
    return map_tensors(obj, lambda tensor: tensor.detach().clone() if tensor.is_cpu else tensor.detach())


def broadcast(obj: _T) -> _T:
    """Rank 0's `obj`, on every rank. Tensors that were on a GPU arrive on each rank's own."""
    if _alone():
        return obj
    theirs: _T = object_collectives.broadcast(_portable(obj) if ranks.is_main() else None)
    return obj if ranks.is_main() else theirs


class _Part(NamedTuple):
    """What one rank sends to a gather."""

    obj: Any
    outlines: list[Outline]  # of its tensors that need a gradient, which go apart
    is_a_repeat: bool
    passes: list[row_order.Served]


class _Slot:
    """Stands for a tensor that needs a gradient."""

    def __init__(self, index: int) -> None:
        self.index = index


def gather(obj: Any, cat: bool = False) -> Any:
    """Each rank's `obj`, as a list by rank. Gradients flow back through its tensors to the rank that made them.

    With `cat=True`, tensors, arrays or lists are joined along their first dimension, and their lengths may differ.
    Dicts and tuples of these are joined item by item. The results of an evaluation with `nbddp.loader` come in the
    data's order, and anything else in rank order.
    """
    if _alone():
        return joined([obj]) if cat else [obj]
    needing: list[torch.Tensor] = []

    def set_apart(tensor: torch.Tensor) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not (tensor.requires_grad and torch.is_grad_enabled() and is_plain):
            return _portable(tensor)
        needing.append(tensor)
        return _Slot(len(needing) - 1)

    rest = map_tensors(obj, set_apart)
    own = _Part(rest, list(map(Outline.of, needing)), row_order.is_at_a_repeat(), row_order.finished() if cat else [])
    parts: list[_Part] = object_collectives.gather(own)
    tensors = differentiable.all_gather(needing, [part.outlines for part in parts])
    objects = [
        map_leaves(part.obj, lambda slot, theirs=theirs: theirs[slot.index], _Slot) if theirs else part.obj  # type: ignore[misc]
        for part, theirs in zip(parts, tensors, strict=True)
        if not part.is_a_repeat
    ]
    row_order.note_gather(cat=cat)
    if not cat:
        return objects
    passes = [part.passes for part in parts]
    return joined(objects, functools.partial(row_order.places, passes) if all(passes) else None)


def mean(x: Any, weight: Any = 1) -> Any:
    """The mean of `x` over the ranks, each counted `weight` times: `mean(accuracy, weight=n_samples)`.

    A number gives a float, and a tensor a tensor of the same shape, through which gradients flow back. A rank of
    weight 0 does not count.
    """
    alone = _alone()
    where = accelerator.CPU if alone else backends.device_for(accelerator.CPU)
    values = (
        x.to(where).double() if isinstance(x, torch.Tensor) else torch.as_tensor(x, dtype=torch.float64, device=where)
    )
    count = 0.0 if not alone and row_order.is_at_a_repeat() else float(weight)
    weighted = (values if count else values.nan_to_num()).flatten() * count  # with no samples, its x may be NaN
    totals = torch.cat([weighted, weighted.new_tensor([count])])
    if not alone:
        totals = summing.all_reduce(totals)
    result = (totals[:-1] / totals[-1].detach()).reshape(values.shape)
    if isinstance(x, torch.Tensor):
        return result.to(x.dtype if x.is_floating_point() else torch.get_default_dtype()).to(x.device)
    return result.cpu().numpy() if hasattr(x, "shape") and values.dim() else result.tolist()


def barrier() -> None:
    """Wait until all ranks have come here."""
    if not _alone():
        dist.barrier()
