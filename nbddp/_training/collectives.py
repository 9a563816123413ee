"""Collectives on plain objects. All ranks must call each one, and all get the result."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends, object_collectives
from nbddp._training import ranks
from nbddp._training.batches import map_tensors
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


def gather(obj: Any, cat: bool = False) -> Any:
    """Each rank's `obj`, as a list by rank.

    With `cat=True`, tensors, arrays or lists are joined along their first dimension, in rank order, and
    their lengths may differ. Dicts and tuples of these are joined item by item.
    """
    parts = [obj] if _alone() else object_collectives.gather(_portable(obj))
    return joined(parts) if cat else parts


def mean(x: Any, weight: Any = 1) -> Any:
    """The mean of `x` over the ranks, each counted `weight` times: `mean(accuracy, weight=n_samples)`.

    A number gives a float, and a tensor a tensor of the same shape. A rank of weight 0 does not count.
    """
    alone = _alone()
    where = accelerator.CPU if alone else backends.device_for(accelerator.CPU)
    values = torch.as_tensor(
        x.detach().to(where) if isinstance(x, torch.Tensor) else x, dtype=torch.float64, device=where
    )
    count = float(weight)
    weighted = values.flatten() * count if count else torch.zeros_like(values.flatten())  # its x may be NaN
    totals = torch.cat([weighted, weighted.new_tensor([count])])
    if not alone:
        dist.all_reduce(totals)
    result = (totals[:-1] / totals[-1]).reshape(values.shape)
    if isinstance(x, torch.Tensor):
        return result.to(x.dtype if x.is_floating_point() else torch.get_default_dtype()).to(x.device)
    return result.cpu().numpy() if hasattr(x, "shape") and values.dim() else result.tolist()


def barrier() -> None:
    """Wait until all ranks have come here."""
    if not _alone():
        dist.barrier()
