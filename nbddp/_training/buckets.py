"""Carries DDP's bucket layout over a resume.

A new wrapper sums its first gradients in one layout, and all later ones in the order in which they were ready. From
three ranks up the layout changes the rounding, so a resumed run's first step would differ from an unbroken run's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat import internals
from nbddp._rank.distributed import gradients
from nbddp._transfer.pickling import wrappers


def _wrapped(model: nn.Module) -> Iterator[tuple[int, nn.Module, Any]]:
    """Each bare module in a model, with its place and its DDP wrapper or None."""
    outer = {wrappers.unwrap(each): each for each in model.modules() if isinstance(each, DistributedDataParallel)}
    for place, module in enumerate(each for each in model.modules() if wrappers.inner_of(each) is None):
        wrapper = outer.get(module) or getattr(vars(module).get(wrappers.LOCAL), "wrapper", None)
        yield place, module, wrapper if isinstance(wrapper, DistributedDataParallel) else None


def orders(model: nn.Module) -> dict[int, list[int]]:
    """A collective. For each wrapped part, by its place, the order in which its gradients were ready."""
    found = {}
    for place, _, wrapper in _wrapped(model):
        # Without these, a resume is exact only up to rounding.
        rebuild, facts = (
            internals.find(wrapper, name) for name in ("reducer._rebuild_buckets", "_get_ddp_logging_data")
        )
        if rebuild is not None and facts is not None and not wrapper.static_graph:
            rebuild()  # as its next forward pass would
            wrapper.logger.set_runtime_stats_and_log()
            layout = facts().get("rebuilt_per_bucket_param_indices", "")
            found[place] = [int(index) for index in layout.replace(",", " ").split()]
    return found


def restore(model: nn.Module, saved: dict[int, list[int]]) -> None:
    """A collective. A part that is not wrapped yet gets its layout in `prepare`."""
    for place, module, wrapper in _wrapped(model):
        if saved.get(place):
            wrappers.local_of(module).gradient_order = saved[place]
            if wrapper is not None:
                lay_out(wrapper)


def lay_out(wrapper: Any) -> None:
    """By a throwaway backward pass of zeros, in which the gradients are ready in the saved order."""
    local = wrappers.local_of(wrappers.unwrap(wrapper))
    order, local.gradient_order = local.gradient_order, None
    build = internals.find(wrapper, "_build_params_for_reducer") or internals.find(
        wrapper, "_build_parameters_for_reducer"
    )
    rebuild = internals.find(wrapper, "reducer._rebuild_buckets")
    if not order or build is None or rebuild is None or internals.find(wrapper, "_comm_hooks", True):
        return
    parameters, sparse = build()
    if sorted(order) != list(range(len(parameters))) or any(sparse) or wrapper.static_graph:
        return
    kept = [parameter.grad for parameter in parameters]
    with torch.enable_grad():
        total: Any = 0
        for index in reversed(order):
            parameters[index].grad = None
            total = total + parameters[index].sum()
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        gradients.of(wrapper).expect_ddp()
        total.backward(torch.zeros_like(total))
    rebuild()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient
