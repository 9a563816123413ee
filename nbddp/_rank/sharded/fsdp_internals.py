"""What `fully_shard` puts on a module, and the state of its passes. torch has no way to undo or to reset either."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from nbddp._compat import internals

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_HOMES = ("torch.distributed.fsdp", "torch.distributed.tensor", "nbddp._rank.sharded.pass_hooks")
_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api")


def is_unit(module: Any) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return issubclass(type(module), getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def units(model: nn.Module) -> list[Any]:
    return list(filter(is_unit, model.modules()))


def own_class(module: nn.Module) -> type:
    """Its class before `fully_shard` made a subclass of that."""
    return type(module).__bases__[1] if is_unit(module) else type(module)


@contextlib.contextmanager
def own_classes(model: nn.Module) -> Iterator[None]:
    """For the block, in place of the subclasses that FSDP has made."""
    with contextlib.ExitStack() as undo:
        for unit in units(model):
            undo.callback(setattr, unit, "__class__", type(unit))
            unit.__class__ = own_class(unit)
        yield


def _state(unit: Any) -> Any:
    return internals.find(unit, "_get_fsdp_state", lambda: None)()


def _groups(state: Any) -> list[Any]:
    groups = internals.find(state, "_fsdp_param_groups")
    return list(filter(None, [internals.find(state, "_fsdp_param_group")] if groups is None else groups))


def parameter_groups(model: nn.Module) -> Iterator[Any]:
    return (group for unit in units(model) for group in _groups(_state(unit)))


def reshard(model: nn.Module) -> None:
    """Put the shards back into the modules. `reshard` alone does not, after a pass that was cut short."""
    for group in parameter_groups(model):
        internals.find(group, "_to_sharded", lambda: None)()
        for parameter in group.fsdp_params:  # the group may not know that some are unsharded
            if parameter.sharded_state.name != "SHARDED":
                parameter.to_sharded()


def is_between_passes(model: nn.Module) -> bool:
    owners = (*map(_state, units(model)), *parameter_groups(model))
    return all(internals.find(each, "_training_state.name") == "IDLE" for each in owners)


def abandon_pass(model: nn.Module) -> None:
    """Forget a forward or backward pass that was cut short. Unlike `reset_iter_state`, it waits for no collective."""
    reshard(model)
    for state in filter(None, map(_state, units(model))):
        _reset(state, "_modules_to_run_forward")
        _reset(internals.find(state, "_state_ctx"), "iter_forward_root", "post_backward_final_callback_queued")
        _reset(
            internals.find(state, "_comm_ctx"),
            *("all_gather_state", "reduce_scatter_state", "reduce_scatter_states"),
            *("post_forward_order", "_last_post_reduce_events"),
        )
        for group in _groups(state):
            _reset(
                group,
                *("_all_gather_result", "_post_reduce_event", "_reshard_after_forward_event"),
                *("_partial_reduce_output", "_all_reduce_state", "_post_forward_indices"),
            )
            for parameter in group.fsdp_params:
                _reset(parameter, "unsharded_accumulated_grad", "grad_offload_event")
                parameter.sharded_param.grad = None
                if (whole := internals.find(parameter, "_unsharded_param")) is not None:
                    whole.grad = None


def _reset(owner: Any, *names: str) -> None:
    """Those that this torch has."""
    own = getattr(owner, "__dict__", {})
    if "_training_state" in own:
        own["_training_state"] = type(own["_training_state"]).IDLE
    for name in own.keys() & names:
        own[name] = type(own[name])() if type(own[name]) in (list, set, dict, bool) else None


@dataclass
class Removed:
    """All of FSDP's that one module had, except for its sharded parameters."""

    module: nn.Module
    cls: type | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    hooks: dict[str, dict[int, Any]] = field(default_factory=dict)  # by table
    orders: dict[str, list[int]] = field(default_factory=dict)  # of all hooks in those tables
    registered: Any = None

    def put_back(self) -> None:
        module = self.module
        if self.cls is not None:
            module.__class__ = self.cls
        if self.registered is not None:
            _registry()[module] = self.registered
        vars(module).update(self.attributes)
        self._put_back_hooks(())

    def put_back_others_hooks(self) -> None:
        hooks = (item for name in _HOOK_TABLES for item in self.hooks.get(name, {}).items())
        self._put_back_hooks({key for key, hook in hooks if _is_fsdps(hook)})

    def _put_back_hooks(self, but: Collection[int]) -> None:
        for name, hooks in self.hooks.items():
            table = vars(self.module)[name]
            both = {**table, **{key: hook for key, hook in hooks.items() if key not in but}}
            table.clear()
            table.update({key: both[key] for key in (*self.orders[name], *both) if key in both})


def hook_keys(model: nn.Module) -> set[int]:
    return {key for module in model.modules() for name in _HOOK_TABLES for key in vars(module).get(name, ())}


def strip(model: nn.Module, other_hooks: Collection[int] = ()) -> list[Removed]:
    """Make the modules of their own classes again. Their parameters stay sharded."""
    reshard(model)
    return [_strip(module, other_hooks) for module in model.modules()]


def _strip(module: nn.Module, other_hooks: Collection[int]) -> Removed:
    own, removed = vars(module), Removed(module)
    hooks = (item for name in _HOOK_TABLES for item in own.get(name, {}).items())
    keys = {key for key, hook in hooks if key in other_hooks or _is_fsdps(hook)}
    for name in (*_HOOK_TABLES, *_HOOK_FLAGS):
        if found := keys.intersection(table := own.get(name, {})):
            removed.orders[name], removed.hooks[name] = list(table), {key: table.pop(key) for key in found}
    for name, value in list(own.items()):
        if name.startswith(_MARKS) or (type(value) is types.MethodType and _is_fsdps(value)):
            removed.attributes[name] = own.pop(name)
    if is_unit(module):
        removed.cls, module.__class__ = type(module), own_class(module)
        removed.registered = _registry().pop(module, None)
    return removed


def _registry() -> Any:
    return internals.find(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})


def _is_fsdps(function: Any) -> bool:
    """A hook, or a method of `register_fsdp_forward_method`, which takes the name and the module of what it wraps."""
    while (inner := getattr(function, "hook", None) or getattr(function, "func", None)) is not None:
        function = inner
    homes = getattr(function, "__module__", ""), getattr(function, "__globals__", {}).get("__name__", "")
    return any(str(home).startswith(_HOMES) for home in homes)
