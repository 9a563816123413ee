"""Lets one optimizer, or one clipping, take a sharded model's parameters together with plain ones beside it.

torch's foreach and fused kernels, which a GPU uses by default, refuse such a list unless they are told that the plain
tensors are the same on all ranks.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_hooks: list[Any] = []
_in_step = contextlib.ExitStack()


def begin() -> None:
    """Such plain parameters have been found, and are averaged from now on."""
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))
        _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: _in_step.close())))


def end_job() -> None:
    _in_step.close()  # after a step that raised
    while _hooks:
        _hooks.pop().remove()


def as_replicated() -> contextlib.AbstractContextManager[None]:
    if not _hooks:
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def _before_step(*_: Any) -> None:
    _in_step.close()
    _in_step.enter_context(as_replicated())
