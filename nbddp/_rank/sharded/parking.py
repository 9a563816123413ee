"""Between jobs a sharded model is *parked*: it looks like the plain model that the notebook has.

FSDP's classes and hooks are taken off, and proxies take the shards' places in modules and optimizers. So surveys,
deltas and pulls treat it as any other model, in both directions. The next cell finds it sharded again.
"""

from __future__ import annotations

import gc
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._compat import dtensors
from nbddp._rank import context
from nbddp._rank.sharded import fsdp_internals, optimizer_shards, proxies, sharder
from nbddp._transfer.pickling import wrappers


class Parked(NamedTuple):
    removed: list[fsdp_internals.Removed]
    outline: list[Any]


def outermost() -> list[nn.Module]:
    """The sharded models, in an order that all ranks share."""
    known = list(sharder.models)
    inner = {each for model in known for each in model.modules() if each is not model}
    return sorted((model for model in known if model not in inner), key=_first_key)


def _first_key(model: nn.Module) -> str:
    return next((str(shard.key) for each in model.modules() for shard in proxies.on(each).values()), "")


def follow_replacements() -> None:
    """`load_state_dict(assign=True)` gives a sharded model new parameters."""
    for module in (each for model in outermost() for each in model.modules()):
        for name, shard in proxies.on(module).items():
            if dtensors.is_sharded(now := module._parameters.get(name)):
                shard.tensor = now


def park(*, keeps_new_hooks: bool = False) -> None:
    """It runs no collective, and does nothing to what is parked already.

    keeps_new_hooks: those that were added to a model once it was sharded are for that form, and stay on the ranks.
    """
    running = [model for model in outermost() if wrappers.local_of(model).parked is None]
    for model in running:
        fsdp_internals.reshard(model)
    follow_replacements()
    for shard in proxies.live():
        shard.stop_forwarding()
    for model in running:
        new_hooks = fsdp_internals.hook_keys(model) - wrappers.local_of(model).hooks_when_whole
        removed = fsdp_internals.strip(model, new_hooks if keeps_new_hooks else ())
        for module in model.modules():
            for name, shard in list(proxies.on(module).items()):
                if module._parameters.get(name) is shard.tensor:
                    sharder.put(shard.empty_out(), [(module, name)])
                else:
                    del proxies.on(module)[name]
        wrappers.local_of(model).parked = Parked(removed, _outline(model))
    if running:
        for optimizer in optimizer_shards.all_live():
            optimizer_shards.park(optimizer)


def _outline(model: nn.Module) -> list[Any]:
    """All that FSDP has taken for granted."""
    modules = [(type(each), each) for each in model.modules()]
    parameters = [
        (id(each), each.shape, each.dtype, (shard := proxies.of(each)) and shard.is_intact(), places)
        for each, places in sharder.places_of_parameters(model)
    ]
    return [*modules, *parameters]


def unpark(*, alone: bool = False) -> list[str]:
    """Gives lines for the user. A collective if the notebook has changed a model's layers, which `alone` leaves out."""
    notes, parked = [], [model for model in outermost() if wrappers.local_of(model).parked is not None]
    for model in parked:
        local = wrappers.local_of(model)
        local.hooks_when_whole = fsdp_internals.hook_keys(model)
        if local.parked.outline == _outline(model):
            _resume(model, local.parked)
        elif alone:
            continue
        elif local.sharding is not None:
            assert context.current is not None
            for removed in local.parked.removed:
                removed.put_back_others_hooks()
            whole = local.hooks_when_whole
            sharder.shard(model, local.sharding.sharding, context.current.device, {})
            local.hooks_when_whole = whole
        else:
            _dissolve(model, local.parked)
            notes.append(
                f"The notebook changed the layers of this {type(model).__name__}, so it is whole on each rank now. "
                "Call fully_shard on it again."
            )
        local.parked = None
    if parked:
        optimizer_shards.follow(optimizer_shards.all_live(), optimizer_shards.shard_for)
    for shard in proxies.live():
        shard.forward()
    return notes


def _resume(model: nn.Module, parked: Parked) -> None:
    for module in model.modules():
        for name, shard in proxies.on(module).items():
            assert shard.proxy is not None
            module._parameters[name] = shard.tensor.requires_grad_(shard.proxy.requires_grad)
    for removed in parked.removed:
        removed.put_back()


def _dissolve(model: nn.Module, parked: Parked) -> None:
    """For a model that the user sharded, since only their code knows how."""
    gc.collect()  # so that all ranks have the same optimizers
    optimizers = sorted(optimizer_shards.all_live(), key=optimizer_shards.order)
    old, whole = sharder.places_of_parameters(model), dict[int, torch.Tensor]()
    with torch.no_grad():
        for optimizer in optimizers:
            optimizer_shards.make_whole(optimizer, {id(each) for each, _ in old})
        for parameter, places in old:
            if (shard := proxies.of(parameter)) is not None:
                sharder.put(whole.setdefault(id(parameter), shard.dissolve()), places)
    optimizer_shards.follow(optimizers, lambda each: whole.get(id(each)))
    for removed in parked.removed:
        removed.put_back_others_hooks()
        proxies.on(removed.module).clear()
        sharder.models.discard(removed.module)
