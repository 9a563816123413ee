"""Keeps a DDP wrapper true to its model.

DDP fixes its buckets and hooks when it is built. Unfreeze a layer afterwards, and the replicas drift apart
with no error. Rebuilding the wrapper in place leaves every variable that holds it valid.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat import internals
from nbddp._rank.distributed import gradients
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry

_BUILT = "_nbddp_built"
CAN_SKIP_SYNC = "init_sync" in inspect.signature(DistributedDataParallel).parameters

_live: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()


class _Built(NamedTuple):
    options: dict[str, Any]
    tensors: list[Any]  # held, so that the ids in `layout` stay theirs
    layout: list[Any]
    world: Any

    def __reduce__(self) -> Any:
        return type(None), ()


def _layout(module: nn.Module) -> list[Any]:
    parameters = [(id(each), each.requires_grad, each.dtype, each.shape, each.device) for each in module.parameters()]
    return [*parameters, *(name for name, _ in module.named_buffers())]


def live() -> list[DistributedDataParallel]:
    """Oldest first. Which dropped ones are still here differs between ranks, with their garbage collectors."""
    return [wrapper for wrapper in _live if _BUILT in vars(wrapper)]


def note_built(wrapper: nn.Module, options: dict[str, Any]) -> None:
    if isinstance(wrapper, DistributedDataParallel):
        module = wrapper.module
        if options.get("process_group") is dist.group.WORLD:
            options = {**options, "process_group": None}  # whichever group is the default at a rebuild
        vars(wrapper)[_BUILT] = _Built(options, list(module.parameters()), _layout(module), dist.group.WORLD)
        local = wrappers.local_of(wrappers.unwrap(module))
        local.replicated, local.steps_alone = spans_all_ranks(wrapper), False
        _live[wrapper] = None
        gradients.attach(wrapper)


def spans_all_ranks(wrapper: DistributedDataParallel) -> bool:
    options = vars(wrapper)[_BUILT].options
    return options.get("process_group") is None and options.get("device_mesh") is None


def plain_options(obj: Any) -> dict[str, Any] | None:
    """Those that another wrapper could be built with. None unless this is DDP over all ranks."""
    if not issubclass(type(obj), DistributedDataParallel) or _BUILT not in vars(obj) or not spans_all_ranks(obj):
        return None
    return {name: each for name, each in vars(obj)[_BUILT].options.items() if type(each) in (bool, int, float)}


def held_by_objects(entries: Iterable[Entry]) -> list[tuple[int, Any, dict[str, Any]]]:
    """The wrappers that are attributes or items, each with its holder's key, its name or index, and its options."""
    return [
        (entry.key, name, options)
        for entry in (entries if _live else ())
        if any(child.kind is kinds.WRAPPER for child in entry.children) or issubclass(type(entry.obj), nn.Module)
        for name, value in wrappers.places_in(entry.obj).items()
        if (options := plain_options(value)) is not None
    ]


def parameters_in_wrappers() -> set[int]:
    return {id(each) for wrapper in live() for each in vars(wrapper)[_BUILT].tensors}


def first_and_last_trained(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """Of its parameters."""
    tensors = built.tensors if (built := vars(wrapper).get(_BUILT)) is not None else []
    ends = (next((each for each in order if each.requires_grad), None) for order in (tensors, reversed(tensors)))
    return list({id(each): each for each in ends if each is not None}.values())


def release(wrapper: DistributedDataParallel) -> None:
    """Take the wrapper's hooks off the parameters, or a later wrapper would reduce each gradient twice."""
    gradients.detach(wrapper)
    if "reducer" in vars(wrapper) and (remove := internals.find(wrapper, "_remove_autograd_hooks")) is not None:
        with contextlib.suppress(RuntimeError):  # a parameter's dtype or shape has changed, and its hook went with that
            return remove()  # type: ignore[no-any-return]
    for name in ("logger", "reducer"):  # the reducer's destructor removes them too
        vars(wrapper).pop(name, None)


def comm_hooks(wrapper: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """Each with its state."""
    return list(internals.find(wrapper, "_comm_hooks", ()))


def refit(
    wrapper: DistributedDataParallel, module: nn.Module | None = None, options: dict[str, Any] | None = None
) -> None:
    """Rebuild the wrapper if anything that it was built on has changed."""
    built = vars(wrapper)[_BUILT]
    module, options = wrapper.module if module is None else module, built.options if options is None else options
    same = wrapper.module is module and built.options == options and built.layout == _layout(module)
    if not same or built.world is not dist.group.WORLD:
        rebuild(wrapper, module, options)


def rebuild(
    wrapper: DistributedDataParallel,
    module: nn.Module | None = None,
    options: dict[str, Any] | None = None,
    *,
    are_equal: bool = False,
) -> None:
    """This is a collective. Replicas that `are_equal` need no broadcast."""
    module = wrapper.module if module is None else module
    options = vars(wrapper)[_BUILT].options if options is None else options
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return  # DDP would refuse, and there is nothing to keep in step
    hooks = comm_hooks(wrapper)
    release(wrapper)
    for name in ("logger", "reducer"):  # the old buckets must go before the new come
        vars(wrapper).pop(name, None)
    quickly = {"init_sync": False} if are_equal and CAN_SKIP_SYNC else {}
    ready = vars(wrapper).pop("_ready", None)  # prepare's wrapper must not pass DDP's own attributes on
    try:
        DistributedDataParallel.__init__(wrapper, module, **{**options, **quickly})
    finally:
        if ready:
            vars(wrapper)["_ready"] = ready
    vars(wrapper)["training"] = module.training
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    note_built(wrapper, options)
