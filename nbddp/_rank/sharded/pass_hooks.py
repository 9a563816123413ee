"""Tells a sharded model's wrapper of each training pass, also when the loop calls the model itself.

The hooks come and go with FSDP's own, so the notebook's model never has them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from nbddp._compat import internals
from nbddp._transfer.pickling import wrappers


def follow(model: nn.Module) -> None:
    before, after = _hooks()
    if after not in internals.find(model, "_forward_hooks", {}).values():
        model.register_forward_pre_hook(before, prepend=True, with_kwargs=True)  # while its parameters are the shards
        model.register_forward_hook(after)


@functools.cache
def _hooks() -> tuple[Any, Any]:
    """As a decorator, `disable` would import the compiler with this module."""
    return torch.compiler.disable(_before), torch.compiler.disable(_after)


def _before(model: nn.Module, args: Any, kwargs: Any) -> None:
    if (wrapper := _training_wrapper(model)) is not None:
        wrapper._before_sharded_pass((args, kwargs))


def _after(model: nn.Module, *_: Any) -> None:
    if (wrapper := _training_wrapper(model)) is not None:
        wrapper._after_sharded_pass()


def _training_wrapper(model: nn.Module) -> Any:
    wrapper = wrappers.local_of(model).wrapper
    return wrapper if torch.is_grad_enabled() and hasattr(type(wrapper), "_after_sharded_pass") else None
