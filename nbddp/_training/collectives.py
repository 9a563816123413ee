"""Collectives on plain objects. All ranks must call each one, and all get the result."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbddp._training import ranks
from nbddp._training.batches import map_tensors

_T = TypeVar("_T")
_CPU = torch.device("cpu")


def _alone() -> bool:
    return not ranks.join_group() or ranks.world_size() == 1


class _OnGpu:
    """A GPU tensor in transit. Pickled as it is, it would arrive on the sender's GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_own_device, (self.tensor,)


def _on_own_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(ranks.device())


def _portable(obj: Any) -> Any:
    # The clone is for views, whose whole storage pickle would take along.
    return map_tensors(obj, lambda tensor: _OnGpu(tensor) if tensor.is_cuda else tensor.detach().clone())


def broadcast(obj: _T) -> _T:
    """Rank 0's `obj`, on every rank. Tensors that were on a GPU arrive on each rank's own."""
    if _alone():
        return obj
    box = [_portable(obj) if ranks.is_main() else None]
    dist.broadcast_object_list(box, src=0)
    return obj if ranks.is_main() else box[0]  # type: ignore[return-value]


def gather(obj: Any, cat: bool = False) -> Any:
    """Each rank's `obj`, as a list by rank.

    With `cat=True`, tensors, arrays or lists are joined along their first dimension, in rank order, and
    their lengths may differ. Dicts and tuples of these are joined item by item.
    """
    parts = [obj]
    if not _alone():
        parts = [None] * ranks.world_size()
        dist.all_gather_object(parts, _portable(obj))
    return _joined(parts) if cat else parts


def _joined(parts: list[Any]) -> Any:
    # A rank with no samples has no tensor to give, only an empty list.
    parts = [part for part in parts if not (isinstance(part, list) and not part)] or [[]]
    first, numpy = parts[0], sys.modules.get("numpy")
    if isinstance(first, torch.Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if numpy is not None and isinstance(first, numpy.ndarray):
        return numpy.concatenate([numpy.atleast_1d(part) for part in parts])
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(column)) for column in zip(*parts, strict=True))
    raise TypeError(f"cat=True joins tensors, arrays and lists, not a {type(first).__name__}. Leave cat out.")


def mean(x: Any, weight: Any = 1) -> Any:
    """The mean of `x` over the ranks, each counted `weight` times: `mean(accuracy, weight=n_samples)`.

    A number gives a float, and a tensor a tensor of the same shape. A rank of weight 0 does not count.
    """
    alone = _alone()
    where = ranks.device() if not alone and "nccl" in dist.get_backend() else _CPU
    values = torch.as_tensor(x.detach() if isinstance(x, torch.Tensor) else x, dtype=torch.float64, device=where)
    count = float(weight)
    weighted = values.flatten() * count if count else torch.zeros_like(values.flatten())  # its x may be NaN
    totals = torch.cat([weighted, weighted.new_tensor([count])])
    if not alone:
        dist.all_reduce(totals)
    result = (totals[:-1] / totals[-1]).reshape(values.shape)
    if isinstance(x, torch.Tensor):
        return result.to(x.device, x.dtype if x.is_floating_point() else torch.get_default_dtype())
    return result.cpu().numpy() if hasattr(x, "shape") and values.dim() else result.tolist()


def barrier() -> None:
    """Wait until all ranks have come here."""
    if not _alone():
        dist.barrier()


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do, so that it alone downloads or fills a cache."""
    if not ranks.is_main():
        barrier()
    yield
    if ranks.is_main():
        barrier()
