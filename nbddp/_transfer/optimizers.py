"""An optimizer's state belongs on the device of its parameters, and torch does not move it with them."""

from __future__ import annotations

from typing import Any

import torch


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        # As in Optimizer.load_state_dict: the step count stays on the CPU, except for these kernels.
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            for name, value in state.items() if isinstance(state, dict) else ():
                on_cpu = name == "step" and not counts_on_device
                state[name] = _moved(value, torch.device("cpu") if on_cpu else parameter.device)  # type: ignore[index]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if type(value) is list:
        value[:] = [_moved(item, device) for item in value]  # LBFGS keeps its history in lists
    return value
