"""After a cell ended early, the ranks may be at different points of a step. This makes them one model again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from nbddp._compat import internals
from nbddp._devices import accelerator, checksum, copies, object_collectives
from nbddp._rank.distributed import ddp, tensor_collectives
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code
from nbddp._transfer.table.entries import Entry, below
from nbddp._transfer.table.object_table import ObjectTable


def make_replicas_equal(objects: Mapping[int, Any], source: int, progress: Callable[[], None]) -> list[Any]:
    """A collective. `objects` have the same keys on all ranks. Returns those that took the state of rank `source`."""
    found = {key: obj for key, obj in objects.items() if _is_replica(obj)}
    held = set(map(id, objects.values()))
    models = {key: obj for key, obj in found.items() if isinstance(obj, nn.Module)}
    # A wrapper that only a traceback still holds is gone on the other ranks.
    own_wrappers = {
        key: [each for each in ddp.live() if wrappers.unwrap(each) is model and _is_in_use(each, held)]
        for key, model in models.items()
    }
    shapes = {key: _outline(obj, len(own_wrappers.get(key, ()))) for key, obj in found.items()}
    everyones = object_collectives.gather(shapes)
    common = [key for key in sorted(found) if all(each.get(key) == shapes[key] for each in everyones)]

    replicated = [models[key] for key in common if key in models]
    parameters = {id(parameter) for model in replicated for parameter in model.parameters()}
    theirs = [found[key] for key in common if key not in models and _belongs_to(found[key], parameters)]
    for obj in (*replicated, *(theirs if replicated else ())):
        clear_half_step(obj)
        _take(obj, source, progress)
    for key in common:
        for wrapper in own_wrappers.get(key, ()):
            ddp.rebuild(wrapper, are_equal=True)
    return [*replicated, *theirs]


def clear_half_step(obj: Any) -> None:
    """Drop what an unfinished iteration left: gradients, and a scaler's note of having unscaled them."""
    if issubclass(type(obj), (nn.Module, torch.optim.Optimizer)):
        obj.zero_grad()
        forget_scaling(obj)
    elif issubclass(type(obj), torch.amp.GradScaler) and obj.is_enabled():
        internals.find(obj, "_per_optimizer_states", {}).clear()


def forget_scaling(obj: Any) -> None:
    """GradScaler puts these on a fused optimizer for one step. Left there, they would scale or skip all later ones."""
    for name in ("grad_scale", "found_inf") if issubclass(type(obj), torch.optim.Optimizer) else ():
        vars(obj).pop(name, None)


def _is_replica(obj: Any) -> bool:
    if isinstance(obj, nn.Module):
        local = vars(obj).get(wrappers.LOCAL)
        return local is not None and bool(local.replicated)
    sorts = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    return isinstance(obj, sorts) and not hasattr(obj, "process_group")  # ZeRO's state is sharded


def _is_in_use(wrapper: Any, held: set[int]) -> bool:
    prepared = wrappers.local_of(wrappers.unwrap(wrapper)).wrapper is wrapper
    return (prepared or id(wrapper) in held) and ddp.spans_all_ranks(wrapper)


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


def _take(obj: Any, source: int, progress: Callable[[], None]) -> None:
    if isinstance(obj, nn.Module):
        _equalize(_tensors(obj), source, progress)
    elif isinstance(obj, torch.optim.Optimizer):
        _equalize(_shape_state_like(obj, source), source, progress)
    else:
        state = object_collectives.broadcast(obj.state_dict(), source)
        if state != obj.state_dict():
            obj.load_state_dict(state)


def _equalize(tensors: list[torch.Tensor], source: int, progress: Callable[[], None]) -> None:
    """Only those that differ are sent, from device to device."""
    own = []
    for tensor in tensors:
        own.append(checksum.of(copies.flat_bytes(tensor.detach().contiguous())))
        progress()
    for tensor, *checksums in zip(tensors, *object_collectives.gather(own), strict=True):
        if len(set(checksums)) > 1:
            tensor_collectives.broadcast_values([tensor], source)
            accelerator.wait_for_stream(tensor.device)
            progress()


class _Blank(NamedTuple):
    """Stands for a tensor in an optimizer's state."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool


def _shape_state_like(optimizer: torch.optim.Optimizer, source: int) -> list[torch.Tensor]:
    """Take all but the values of the tensors, and give those. `load_state_dict` would hold all of them twice."""

    def outline(value: Any) -> Any:
        if type(value) is list:
            return list(map(outline, value))
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        return _Blank(value.shape, value.dtype, value.is_cpu) if is_plain else value

    def fill(theirs: Any, own: Any, parameter: torch.Tensor) -> Any:
        if type(theirs) is list:
            olds = itertools.chain(own if type(own) is list else (), itertools.repeat(None))
            return [fill(each, old, parameter) for each, old in zip(theirs, olds, strict=False)]
        if not isinstance(theirs, _Blank):
            return theirs
        if not isinstance(own, torch.Tensor) or outline(own) != theirs:
            like = parameter if parameter.shape == theirs.shape else torch.empty(theirs.shape, device="meta")
            own = torch.zeros_like(like, dtype=theirs.dtype, device="cpu" if theirs.is_cpu else accelerator.current())
        tensors.append(own)
        return own

    tensors: list[torch.Tensor] = []
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    settings = [{name: each for name, each in group.items() if name != "params"} for group in optimizer.param_groups]
    states = [{name: outline(each) for name, each in optimizer.state.get(key, {}).items()} for key in parameters]
    settings, states = object_collectives.broadcast((settings, states), source)
    for group, theirs in zip(optimizer.param_groups, settings, strict=True):
        group.update(theirs)
    for parameter, theirs in zip(parameters, states, strict=True):
        own = optimizer.state.get(parameter, {})
        state = {name: fill(each, own.get(name), parameter) for name, each in theirs.items()}
        if state:
            own.clear()
            optimizer.state[parameter].update(state)
        else:
            optimizer.state.pop(parameter, None)
    return tensors


def name_stale_holders(table: ObjectTable) -> list[str]:
    """One line about the variables that still hold a group that was replaced."""
    names = [
        name
        for name, value in code.namespace().items()
        if any(_holds_old_group(entry) for entry in below(table.entries_of([value])))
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
    return _is_old_group(obj) or _is_old_group(culprit)


def _is_old_group(obj: Any) -> bool:
    return isinstance(obj, dist.ProcessGroup) and obj not in internals.find(
        dist, "distributed_c10d._world.pg_names", [dist.group.WORLD]
    )
