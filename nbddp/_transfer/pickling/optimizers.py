"""What an optimizer needs after a move to another device or process."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._transfer.memory import pages, tensors


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Its state belongs on the device of its parameters, and torch does not move it with them."""
    for state, name, device in _homes(optimizer):
        state[name] = _moved(state[name], device)
    _copy_mapped_pages(optimizer)


def _copy_mapped_pages(optimizer: torch.optim.Optimizer) -> None:
    """On a rank, this comes before the first step, which writes to all of them."""
    parameters = (each for group in optimizer.param_groups for each in group["params"]) if pages.mappings else ()
    for parameter in (each for each in parameters if type(each) is torch.nn.Parameter and each.is_cpu):
        if parameter.grad is not None and not parameter.grad.is_sparse:
            state = optimizer.state.get(parameter)
            for tensor in (parameter, *(state.values() if isinstance(state, dict) else ())):
                if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensors.is_dense(tensor):
                    pages.will_write(tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 0)


def misplaced(optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, torch.device]]:
    """The tensors that `follow_parameters` would move, and where to."""
    return [
        (tensor, device)
        for state, name, device in _homes(optimizer)
        for tensor in (state[name] if type(state[name]) is list else [state[name]])
        if isinstance(tensor, torch.Tensor) and tensor.device != device
    ]


def _homes(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, str, torch.device]]:
    for group in optimizer.param_groups:
        # As in Optimizer.load_state_dict: the step count stays on the CPU, except for these kernels.
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            for name in list(state) if isinstance(state, dict) else ():
                yield state, name, torch.device("cpu") if name == "step" and not counts_on_device else parameter.device


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if type(value) is list:
        value[:] = [_moved(item, device) for item in value]  # LBFGS keeps its history in lists
    return value


def reduce_hooked_step(function: Any) -> tuple[Any, ...] | None:
    """A scheduler holds `Adam.step`. Where no Adam was made yet, that name gives a step that runs no hooks."""
    if not vars(function).get("hooked") or not function.__qualname__.endswith(".step"):
        return None
    owner = operator.attrgetter(function.__qualname__.removesuffix(".step"))(sys.modules[function.__module__])
    return _hooked_step, (owner,)


def _hooked_step(cls: Any) -> Any:
    if (patch := internals.find(cls, "_patch_step_function")) is not None:
        patch(object.__new__(cls))
    return cls.step
