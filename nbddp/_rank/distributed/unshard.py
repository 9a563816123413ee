"""Undoes `fully_shard` once a job is over. Every rank takes part, since the shards are everywhere."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from nbddp._compat import internals
from nbddp._rank.distributed import shards
from nbddp._transfer.pickling import wrappers

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api")


def sharded_among(names: Mapping[nn.Module, str]) -> dict[str, nn.Module]:
    """The models that `fully_shard` has sharded, by names that are unique."""
    found: dict[str, nn.Module] = {}
    for model, name in names.items():
        if _sharded_modules(model):
            found[name if name not in found else f"{name}_{len(found)}"] = model
    return found


def unshard(
    models: Mapping[str, nn.Module], originals: Mapping[nn.Module, Mapping[str, Any]], progress: Callable[[], None]
) -> None:
    """Make the models plain again. A collective, which raises `shards.MissingShards` having changed nothing.

    `originals` has each sent module's parameters as they arrived, which take the full weights.
    """
    places: dict[int, list[tuple[nn.Module, str]]] = {}  # by a shard's id; several if it is tied
    found: dict[str, Any] = {}
    for name, model in models.items():
        _reshard(model)
        for path, module in model.named_modules(prefix=name):
            for attribute, shard in module._parameters.items():
                if hasattr(shard, "device_mesh"):
                    if id(shard) not in places:
                        found[f"{path}.{attribute}"] = shard
                    places.setdefault(id(shard), []).append((module, attribute))
    for key, full in shards.join(found, progress, True):
        module, attribute = places[id(found[key])][0]
        parameter = _parameter(full, originals.get(module, {}).get(attribute), found[key].requires_grad)
        for module, attribute in places[id(found[key])]:
            module._parameters[attribute] = parameter
    for model in models.values():
        for module in model.modules():
            _strip(module)
        for module in _sharded_modules(model):
            module.__class__ = type(module).__bases__[1]


def whole_weights(
    models: Mapping[str, nn.Module], join: shards.Join, progress: Callable[[], None], *, keep: bool
) -> dict[nn.Module, dict[str, Any]]:
    """Give the models' full state dicts, and leave them sharded. A rank that does not `keep` them only helps."""
    states, found = {}, {}
    for name, model in models.items():
        _reshard(model)
        states[model] = wrappers.bare_state_dict(model)
        found.update({f"{name}.{key}": each for key, each in states[model].items() if hasattr(each, "device_mesh")})
    whole = dict(join(found, progress, keep))
    if not keep:
        return {model: {} for model in states}
    for name, model in models.items():
        for key, value in states[model].items():
            if torch.is_tensor(value):
                states[model][key] = whole.get(f"{name}.{key}", value).cpu()
    return states


def _sharded_modules(model: nn.Module) -> list[Any]:
    sharded_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if sharded_class is None else [each for each in model.modules() if isinstance(each, sharded_class)]


def _reshard(model: nn.Module) -> None:
    """Put the shards back into the modules. `reshard` alone does not, after a pass that was cut short."""
    for module in _sharded_modules(model):
        module.reshard()
        state = internals.find(module, "_get_fsdp_state", lambda: None)()
        for group in internals.find(state, "_fsdp_param_groups") or [internals.find(state, "_fsdp_param_group")]:
            internals.find(group, "_to_sharded", lambda: None)()
            for parameter in getattr(group, "fsdp_params", ()):  # the group may not know that some are unsharded
                parameter.to_sharded()


def _parameter(full: torch.Tensor, original: Any, requires_grad: bool) -> nn.Parameter:
    if original is None or original.is_meta:
        return nn.Parameter(full, requires_grad)
    original.requires_grad_(False).data = full
    parameter: nn.Parameter = original.requires_grad_(requires_grad)
    return parameter


def _strip(module: nn.Module) -> None:
    for table in _HOOK_TABLES:
        hooks = internals.find(module, table, {})
        for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
            del hooks[key]
            for flags in _HOOK_FLAGS:
                internals.find(module, flags, {}).pop(key, None)
    for name in [name for name in vars(module) if name.startswith(_MARKS)]:
        del vars(module)[name]


def _is_fsdps(hook: Any) -> bool:
    while (inner := getattr(hook, "hook", None) or getattr(hook, "func", None)) is not None:
        hook = inner
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
