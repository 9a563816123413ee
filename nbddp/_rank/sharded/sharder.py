"""Shards a model with `fully_shard`, without ever having it whole on this rank's device."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from nbddp._compat import dtensors
from nbddp._rank import context
from nbddp._rank.sharded import blocks, fsdp_internals, optimizer_shards, pass_hooks, proxies
from nbddp._storage.stored_tensors import LARGE, ON_DISK
from nbddp._transfer.memory import free_memory
from nbddp._transfer.pickling import wrappers

Places = list[tuple[nn.Module, str]]

models: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # all that `fully_shard` was called on, in a rank of nbddp's
is_sharding = False  # then the calls are this module's own, on parameters that only describe the real ones


class Sharding(NamedTuple):
    """What `prepare` was asked for."""

    choice: blocks.Choice
    options: dict[str, Any]

    def spans(self, ranks: int) -> bool:
        """Whether it is over all of this many ranks."""
        return (mesh := self.options.get("mesh")) is None or mesh.size() == ranks


class Applied(NamedTuple):
    sharding: Sharding
    modules: list[nn.Module]  # to tell whether the model has gained a layer since


def option_names() -> set[str]:
    from torch.distributed.fsdp import fully_shard

    return set(inspect.signature(fully_shard).parameters) - {"module"}


def places_of_parameters(model: nn.Module) -> list[tuple[nn.Parameter, Places]]:
    """A tied one has several."""
    found: dict[int, tuple[nn.Parameter, Places]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (parameter, []))[1].append((module, name))
    return list(found.values())


def put(parameter: Any, places: Places) -> None:
    for module, name in places:
        module._parameters[name] = parameter


def is_done(model: nn.Module, sharding: Sharding) -> bool:
    """Whether the model is sharded so already. One that the user has sharded counts, unless more is asked."""
    if not fsdp_internals.is_unit(model):
        return False
    if (applied := wrappers.local_of(model).sharding) is None:
        return sharding == Sharding((), {})
    ignored = set(map(id, _left_whole(model, sharding.options)))
    is_covered = all(dtensors.is_sharded(each) or id(each) in ignored for each in model.parameters())
    return bool(is_covered and applied == Applied(sharding, list(model.modules())))


def as_asked(variables: Mapping[str, Any]) -> dict[str, dict[str, Any] | None]:
    """For each parked model, the keywords of its `prepare`. None if it had none, or they mean nothing elsewhere."""
    found: dict[str, dict[str, Any] | None] = {}
    for name, value in variables.items():
        local = vars(value).get(wrappers.LOCAL) if issubclass(type(value), nn.Module) else None
        if local is not None and local.parked is not None:
            found[name] = None
            if local.sharding is not None:
                choice, options = local.sharding.sharding
                if all(type(each) in (bool, int) or _is_a_policy(each) for each in options.values()):
                    found[name] = {"shard": [getattr(each, "__name__", each) for each in choice] or True, **options}
    return found


def _is_a_policy(option: Any) -> bool:
    return type(option).__module__.startswith("torch.distributed.fsdp") and type(option).__name__.endswith("Policy")


def check(model: nn.Module, sharding: Sharding) -> None:
    """Raise what can be foreseen, before anything has changed."""
    blocks.of(model, sharding.choice)
    scalars = [name for name, each in model.named_parameters() if not each.dim()]
    if scalars and "ignored_params" not in option_names():
        raise ValueError(f"Sharding a model with {', '.join(scalars)}, which has no dimension, needs torch 2.7.")


def _left_whole(model: nn.Module, options: dict[str, Any]) -> set[nn.Parameter]:
    """FSDP refuses a parameter with no dimension, such as CLIP's scale. It is averaged like one beside the model."""
    return {*(options.get("ignored_params") or ()), *(each for each in model.parameters() if not each.dim())}


def shard(model: nn.Module, sharding: Sharding, device: torch.device, loaded: Mapping[int, Any]) -> None:
    """A collective. If it raises, the model is as it was.

    `loaded` has the values of some parameters, by id. The others keep theirs, wherever those are.
    """
    ignored = set(map(id, _left_whole(model, sharding.options)))
    if device.type == "cpu" and dtensors.nbytes(model.parameters()) >= LARGE:
        free_memory.give_back_large_blocks()
    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        for removed in fsdp_internals.strip(model):
            undo.callback(removed.put_back)
        chosen = blocks.of(model, sharding.choice)
        old = [(each, places) for each, places in places_of_parameters(model) if id(each) not in ignored]
        for parameter, places in old:
            undo.callback(put, parameter, places)
            empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            put(nn.Parameter(empty, parameter.requires_grad), places)
        undo.callback(fsdp_internals.strip, model)
        _apply(model, chosen, sharding.options, device)
        new = {id(parameter): places[0][0]._parameters[places[0][1]] for parameter, places in old}
        for parameter, _ in old:
            _fill(new[id(parameter)], parameter, loaded)
        undo.pop_all()
        wrappers.local_of(model).sharding = Applied(sharding, list(model.modules()))
        wrappers.local_of(model).hooks_when_whole = fsdp_internals.hook_keys(model)
        shards = []
        if context.current is not None:
            models.add(model)
            shards = [proxies.adopt(new[id(each)], each, at, is_a_copy=id(each) not in loaded) for each, at in old]
        optimizer_shards.follow(
            optimizer_shards.all_live(), lambda each: new.get(id(each), optimizer_shards.shard_for(each))
        )
        for each in shards:
            each.empty_out()
            each.forward()


def _apply(model: nn.Module, chosen: list[nn.Module], options: dict[str, Any], device: torch.device) -> None:
    """Leaves the shards allocated, and not yet filled."""
    global is_sharding
    from torch.distributed import fsdp

    if options.get("mesh") is None:
        options = {**options, "mesh": dist.init_device_mesh(device.type, (dist.get_world_size(),))}
    if whole := _left_whole(model, options):
        options = {**options, "ignored_params": whole}
    for parameter in whole:
        if not parameter.dim() and not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    is_sharding = True
    try:
        for module in (*chosen, model):
            fsdp.fully_shard(module, **options)
    finally:
        is_sharding = False
    if callable(getattr(type(model), "generate", None)):  # PEFT's goes around the model's own forward
        fsdp.register_fsdp_forward_method(model, "generate")
    pass_hooks.follow(model)
    is_offloaded = isinstance(options.get("offload_policy"), fsdp.CPUOffloadPolicy)
    with _only_shards_in(model):
        model.to_empty(device="cpu" if is_offloaded else device)


@contextlib.contextmanager
def _only_shards_in(model: nn.Module) -> Iterator[None]:
    """`to_empty` would wipe the buffers too."""
    tables = [vars(module)[name] for module in model.modules() for name in ("_parameters", "_buffers")]
    others = [(table, name, each) for table in tables for name, each in table.items() if not dtensors.is_sharded(each)]
    for table, name, _ in others:
        table[name] = None
    try:
        yield
    finally:
        for table, name, each in others:
            table[name] = each


def _fill(new: Any, old: nn.Parameter, loaded: Mapping[int, Any]) -> None:
    proxies.fill(new, loaded[id(old)] if id(old) in loaded else proxies.values_of(old))
    vars(new).update({name: each for name, each in vars(old).items() if not name.startswith(("_fsdp", ON_DISK))})
    if old.grad is not None and not old.grad.is_meta and id(old) not in loaded:
        new.grad = torch.empty_like(new)
        proxies.fill(new.grad, old.grad)
