"""After a cell ended early, makes its sharded models ready for the next.

No rank has a copy that could stand in for another's. So a rank that is a step behind makes that step, with the
gradients that it has already been given.
"""

from __future__ import annotations

import contextlib
import gc

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbddp._devices import accelerator, object_collectives
from nbddp._rank.distributed import recovery
from nbddp._rank.distributed.beside import parameters_of
from nbddp._rank.sharded import fsdp_internals, optimizer_shards, parking
from nbddp._rank.sharded.proxies import Key


def recover(*, catches_up: bool) -> bool:
    """A collective. Says whether the ranks that were behind have caught up."""
    latest = {  # of each outline
        outline: each
        for each in sorted(optimizer_shards.all_live(), key=optimizer_shards.order)
        if (outline := optimizer_shards.outline(each)) is not None
    }
    has_caught_up = catches_up and _catch_up(latest)
    _equalize_settings(latest)
    for model in parking.outermost():
        fsdp_internals.abandon_pass(model)
    return has_caught_up


def _catch_up(optimizers: dict[Key, Optimizer]) -> bool:
    own = dict(optimizer_shards.steps)
    everyones: list[dict[Key, int]] = object_collectives.gather(own)
    outlines = dict.fromkeys(outline for steps in everyones for outline in steps)
    behind = {outline: max(steps.get(outline, 0) for steps in everyones) - own.get(outline, 0) for outline in outlines}
    is_sound = all(_makes_up(optimizers.get(outline), count) for outline, count in behind.items() if count)
    return all(object_collectives.gather(is_sound))


def _makes_up(optimizer: Optimizer | None, count: int) -> bool:
    """The other ranks' step shows that the gradients were averaged. This rank has them if its backward pass ended."""
    if optimizer is None or count != 1 or not all(map(fsdp_internals.is_between_passes, parking.outermost())):
        return False
    if all(each.grad is None for each in parameters_of(optimizer)):
        return False
    with contextlib.suppress(Exception):
        recovery.forget_scaling(optimizer)
        optimizer.step()
        accelerator.wait_for_stream(accelerator.current())
        return True
    return False


def _equalize_settings(optimizers: dict[Key, Optimizer]) -> None:
    """Those of the rank whose schedulers have got furthest."""
    found = [obj for obj in gc.get_objects() if issubclass(type(obj), LRScheduler)]
    schedulers = {
        outline: {type(each).__name__: each for each in found if getattr(each, "optimizer", None) is optimizer}
        for outline, optimizer in optimizers.items()
    }
    own = {
        outline: sum(getattr(each, "last_epoch", 0) for each in mine.values()) for outline, mine in schedulers.items()
    }
    everyones: list[dict[Key, int]] = object_collectives.gather(own)
    for outline in everyones[0]:
        epochs = [each.get(outline, -1) for each in everyones]
        if min(epochs) in (-1, max(epochs)):
            continue
        groups = optimizers[outline].param_groups
        settings = [{name: each for name, each in group.items() if name != "params"} for group in groups]
        states = {name: each.state_dict() for name, each in schedulers[outline].items()}
        settings, states = object_collectives.broadcast((settings, states), epochs.index(max(epochs)))
        for name in schedulers[outline].keys() & states.keys():
            schedulers[outline][name].load_state_dict(states[name])
        for group, theirs in zip(groups, settings, strict=True):
            group.update(theirs)
