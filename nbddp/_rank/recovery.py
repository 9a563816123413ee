"""After a cell ended early, the ranks may be at different points of a step. This makes them one model again."""

from __future__ import annotations

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbddp._rank import ddp
from nbddp._transfer import code, internals, optimizers, wrappers
from nbddp._transfer.mirror import Entry, Mirror, below


def make_replicas_equal(mirror: Mirror, source: int) -> list[Any]:
    """A collective. Returns the objects that took the state of rank `source`."""
    found = {entry.key: entry.obj for entry in mirror.entries() if _is_replica(entry)}
    models = {key: obj for key, obj in found.items() if isinstance(obj, nn.Module)}
    # A wrapper that only a traceback still holds is gone on the other ranks.
    own_wrappers = {
        key: [each for each in ddp.live() if wrappers.unwrap(each) is model and _is_in_use(mirror, each)]
        for key, model in models.items()
    }
    shapes = {key: _outline(obj, len(own_wrappers.get(key, ()))) for key, obj in found.items()}
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, shapes)
    common = [key for key in sorted(found) if all(each.get(key) == shapes[key] for each in everyones)]

    replicated = [models[key] for key in common if key in models]
    parameters = {id(parameter) for model in replicated for parameter in model.parameters()}
    theirs = [found[key] for key in common if key not in models and _belongs_to(found[key], parameters)]
    for obj in (*replicated, *(theirs if replicated else ())):
        clear_half_step(obj)
        _take(obj, source)
    for key in common:
        for wrapper in own_wrappers.get(key, ()):
            ddp.rebuild(wrapper)
    return [*replicated, *theirs]


def clear_half_step(obj: Any) -> None:
    """Drop what an unfinished iteration left: gradients, and a scaler's note of having unscaled them."""
    if issubclass(type(obj), (nn.Module, torch.optim.Optimizer)):
        obj.zero_grad()
    elif issubclass(type(obj), torch.amp.GradScaler) and obj.is_enabled():
        internals.find(obj, "_per_optimizer_states", {}).clear()


def _is_replica(entry: Entry) -> bool:
    if isinstance(entry.obj, nn.Module):
        local = vars(entry.obj).get(wrappers.LOCAL)
        return local is not None and bool(local.replicated)
    sorts = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    return isinstance(entry.obj, sorts) and not hasattr(entry.obj, "process_group")  # ZeRO's state is sharded


def _is_in_use(mirror: Mirror, wrapper: Any) -> bool:
    prepared = wrappers.local_of(wrappers.unwrap(wrapper)).wrapper is wrapper
    return (prepared or mirror.entry_of(wrapper) is not None) and ddp.spans_all_ranks(wrapper)


def _outline(obj: Any, wrapper_count: int) -> Any:
    if isinstance(obj, nn.Module):
        return wrapper_count, [(tuple(each.shape), str(each.dtype), each.requires_grad) for each in _tensors(obj)]
    return [len(group["params"]) for group in getattr(obj, "param_groups", ())]


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _belongs_to(obj: Any, parameters: set[int]) -> bool:
    if isinstance(obj, torch.amp.GradScaler):
        return True
    groups = getattr(obj, "optimizer", obj).param_groups
    return any(id(parameter) in parameters for group in groups for parameter in group["params"])


def _from_rank(source: int, obj: Any) -> Any:
    """Its GPU tensors arrive on each rank's own GPU. Plain pickle would put them on the sender's."""
    torch.save(obj, file := io.BytesIO())
    box = [file.getvalue()]
    dist.broadcast_object_list(box, src=source)
    if dist.get_rank() == source:
        return obj
    return torch.load(io.BytesIO(box[0]), _to_own_device, weights_only=False)


def _to_own_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.cuda()


def _take(obj: Any, source: int) -> None:
    if isinstance(obj, nn.Module):
        ddp.broadcast_values(obj, source)
    elif isinstance(obj, torch.optim.Optimizer):
        _take_optimizer(obj, source)
    else:
        state = _from_rank(source, obj.state_dict())
        if state != obj.state_dict():
            obj.load_state_dict(state)


def _take_optimizer(optimizer: torch.optim.Optimizer, source: int) -> None:
    """In place, a parameter at a time. `load_state_dict` would make new tensors, and hold all of them twice."""
    for group in optimizer.param_groups:
        group.update(_from_rank(source, {name: value for name, value in group.items() if name != "params"}))
        for parameter in group["params"]:
            own = optimizer.state.get(parameter, {})
            state = _from_rank(
                source, {name: each.cpu() if torch.is_tensor(each) else each for name, each in own.items()}
            )
            for name, value in state.items():
                if torch.is_tensor(value) and torch.is_tensor(own.get(name)) and own[name].shape == value.shape:
                    state[name] = own[name].copy_(value)
            if state:
                own.clear()
                optimizer.state[parameter].update(state)
            else:
                optimizer.state.pop(parameter, None)
    optimizers.follow_parameters(optimizer)


def name_stale_holders(mirror: Mirror) -> list[str]:
    """One line about the variables that still hold a group that was replaced."""
    names = [
        name
        for name, value in code.namespace().items()
        if any(_holds_old_group(entry) for entry in below(mirror.entries_of([value])))
    ]
    if not names:
        return []
    return [f"The process group was replaced, and the old one is still held by {', '.join(names)}. Make these anew."]


def _holds_old_group(entry: Entry) -> bool:
    obj = entry.obj
    if isinstance(obj, nn.parallel.DistributedDataParallel):
        hook_groups = [getattr(state, "process_group", state) for _, state in ddp.comm_hooks(obj)]
        return any(map(_is_old_group, [obj.process_group, *hook_groups]))
    culprit = entry.error.culprit if entry.error is not None else None
    return _is_old_group(obj) or _is_old_group(culprit) or type(obj).__name__ in ("DeviceMesh", "DTensor")


def _is_old_group(obj: Any) -> bool:
    return isinstance(obj, dist.ProcessGroup) and obj is not dist.group.WORLD
