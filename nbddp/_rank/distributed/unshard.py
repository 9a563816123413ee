"""Undoes `fully_shard` once a job is over. Every rank takes part, since the shards are everywhere."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from nbddp._compat import internals
from nbddp._transfer.pickling import wrappers

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api")


def unshard(models: Iterable[nn.Module], originals: Mapping[nn.Module, Mapping[str, Any]]) -> None:
    """`originals` has each sent module's parameters as they arrived, which take the full weights."""
    sharded_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if sharded_class is None or not torch.distributed.is_initialized():
        return
    for model in models:
        sharded = [module for module in model.modules() if isinstance(module, sharded_class)]
        for module in sharded:
            module.reshard()
        whole: dict[int, Any] = {}
        replaced = []  # alive until the end, so that the ids in `whole` stay theirs
        for module in model.modules() if sharded else ():
            for name, shard in module._parameters.items():
                if hasattr(shard, "full_tensor"):
                    if id(shard) not in whole:
                        whole[id(shard)] = _gathered(shard, originals.get(module, {}).get(name))
                    replaced.append(shard)
                    module._parameters[name] = whole[id(shard)]
            _strip(module)
        for module in sharded:
            module.__class__ = type(module).__bases__[1]


def whole_weights(models: Iterable[nn.Module], *, keep: bool) -> dict[nn.Module, dict[str, Any]]:
    """The full state dicts of those that are sharded, which stay so. A rank that does not `keep` them only helps."""
    sharded_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    found: dict[nn.Module, dict[str, Any]] = {}
    for model in models if sharded_class is not None and torch.distributed.is_initialized() else ():
        if any(isinstance(module, sharded_class) for module in model.modules()):  # type: ignore[arg-type]
            found[model] = {}
            for key, value in wrappers.bare_state_dict(model).items():
                whole = value.full_tensor() if hasattr(value, "full_tensor") else value
                if keep:
                    found[model][key] = whole.cpu() if torch.is_tensor(whole) else whole
    return found


def _gathered(shard: Any, original: Any) -> nn.Parameter:
    full = shard.detach().full_tensor().cpu()
    if original is None or original.is_meta:
        return nn.Parameter(full, shard.requires_grad)
    original.requires_grad_(False).data = full
    parameter: nn.Parameter = original.requires_grad_(shard.requires_grad)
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
