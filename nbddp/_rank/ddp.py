"""Keeps a DDP wrapper true to its model.

DDP fixes its buckets and hooks when it is built. Unfreeze a layer afterwards, and the replicas drift apart
with no error. Rebuilding the wrapper in place leaves every variable that holds it valid.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_BUILT = "_nbddp_built"


class _Built(NamedTuple):
    options: dict[str, Any]
    tensors: list[Any]  # held, so that the ids in `layout` stay theirs
    layout: list[Any]
    world: Any

    def __reduce__(self) -> Any:
        return type(None), ()


def _layout(module: nn.Module) -> list[Any]:
    return [(id(each), each.requires_grad, each.dtype, each.shape, each.device) for each in module.parameters()]


def note_built(wrapper: nn.Module, options: dict[str, Any]) -> None:
    if isinstance(wrapper, DistributedDataParallel):
        module = wrapper.module
        vars(wrapper)[_BUILT] = _Built(options, list(module.parameters()), _layout(module), dist.group.WORLD)


def release(wrapper: DistributedDataParallel) -> None:
    """Take the wrapper's hooks off the parameters, or a later wrapper would reduce each gradient twice."""
    wrapper._remove_autograd_hooks()


def refit(wrapper: DistributedDataParallel, module: nn.Module, options: dict[str, Any]) -> None:
    """Rebuild the wrapper if anything that it was built on has changed. That is a collective."""
    built = vars(wrapper)[_BUILT]
    same = wrapper.module is module and built.options == options and built.layout == _layout(module)
    if same and built.world is dist.group.WORLD:
        return
    release(wrapper)
    vars(wrapper).clear()
    type(wrapper).__init__(wrapper, module, **options)
    note_built(wrapper, options)
