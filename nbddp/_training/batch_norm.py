"""Keeps the BatchNorm layers of a prepared model equal on all ranks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import nn

from nbddp._devices import accelerator
from nbddp._rank.distributed import tensor_collectives
from nbddp._training import ranks
from nbddp._transfer.pickling import wrappers

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def statistics_in(buffers: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """By `.data`, since autograd has saved them. Its backward pass does not read them."""
    return [each.data for name, each in buffers.items() if name.rpartition(".")[2] in _STATISTICS]


def share_statistics(sharded: nn.Module) -> None:
    """A collective. FSDP leaves each rank its own, so a prediction would depend on the rank that makes it."""
    model = wrappers.unwrap(sharded)
    if (applied := wrappers.local_of(model).sharding) is None or not model.training:
        return
    if applied.sharding.spans(ranks.world_size()) and (own := statistics_in(dict(model.named_buffers()))):
        tensor_collectives.broadcast_values(own)


def synchronize(module: nn.Module, device: torch.device) -> None:
    """Changes the class of each layer, where torch would replace it: the notebook gets its own back."""
    layers = [inner for inner in module.modules() if type(inner) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)]
    if layers and device == accelerator.CPU:
        warnings.warn("sync_batchnorm needs GPUs. On the CPU each rank normalises its own batch.", stacklevel=3)
        return
    for layer in layers:
        local = wrappers.local_of(layer)
        local.original_class, local.added = type(layer), ("process_group",)
        layer.__class__ = nn.SyncBatchNorm
        vars(layer)["process_group"] = None
