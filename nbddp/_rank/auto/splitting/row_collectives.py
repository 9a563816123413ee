"""How tensors enter and leave a split call, in a way that autograd follows to any order.

Outside a split call all ranks have the same values and the same gradients. Inside, a gradient is carried multiplied by
the number of ranks, so that a parameter's is right after averaging, wherever it was used.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbddp._devices import backends, copies
from nbddp._rank.distributed import summing


class Cut(NamedTuple):
    """How one dimension is shared out."""

    dim: int
    sizes: tuple[int, ...]  # by rank

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        rank = dist.get_rank()
        return whole.narrow(self.dim, sum(self.sizes[:rank]), self.sizes[rank])


def shares(rows: int, ranks: int) -> tuple[int, ...]:
    return tuple(rows // ranks + (rank < rows % ranks) for rank in range(ranks))


def joined_data(own: torch.Tensor, cut: Cut) -> torch.Tensor:
    """All ranks' rows, with no gradient."""
    rows = own.detach().movedim(cut.dim, 0).to(backends.device_for(own.device))
    parts = rows.new_empty(len(cut.sizes), max(cut.sizes), *rows.shape[1:])
    if parts.numel():
        padded = rows.contiguous() if len(rows) == max(cut.sizes) else rows.new_zeros(parts.shape[1:])
        if len(rows) < max(cut.sizes):
            padded[: len(rows)] = rows
        dist.all_gather(list(map(copies.flat_bytes, parts)), copies.flat_bytes(padded))  # every backend takes bytes
    whole = torch.cat([part[:size].movedim(0, cut.dim) for part, size in zip(parts, cut.sizes, strict=True)], cut.dim)
    return whole.to(own.device)


class Take(torch.autograd.Function):
    """This rank's rows of a tensor that all have."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, cut: Cut) -> torch.Tensor:
        ctx.cut = cut
        return cut.own(whole).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Join.apply(gradients[0] / len(ctx.cut.sizes), ctx.cut), None


class Join(torch.autograd.Function):
    """All ranks' rows, in order."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, cut: Cut) -> torch.Tensor:
        ctx.cut = cut
        return joined_data(own, cut)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Take.apply(gradients[0], ctx.cut) * len(ctx.cut.sizes), None


class Enter(torch.autograd.Function):
    """A tensor that all ranks have, and that each uses whole on its own rows."""

    @staticmethod
    def forward(_: Any, whole: torch.Tensor) -> torch.Tensor:
        return whole.view_as(whole)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return averaged(gradients[0])


class Leave(torch.autograd.Function):
    """A result that is the same on all ranks, such as a loss."""

    @staticmethod
    def forward(_: Any, same: torch.Tensor) -> torch.Tensor:
        return same.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> Any:
        return Enter.apply(gradients[0])


def averaged(gradient: torch.Tensor) -> torch.Tensor:
    """The whole batch's gradient, from each rank's for its rows."""
    whole: torch.Tensor = Leave.apply(summing.all_reduce(gradient / dist.get_world_size()))
    return whole
