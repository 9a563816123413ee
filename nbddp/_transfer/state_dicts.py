"""An object's state in the form that a checkpoint holds, whole and on the CPU, and back into the object."""

from __future__ import annotations

import contextlib
import copy
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from nbddp._devices import copies
from nbddp._transfer.pickling import wrappers

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def is_stateful(obj: Any) -> bool:
    has_methods = callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))
    return isinstance(obj, (torch.Generator, nn.Parameter)) or (has_methods and not isinstance(obj, type))


def of(name: str, obj: Any, *, is_main: bool = True) -> Any:
    """A collective, for what is sharded. Only rank 0's result is complete."""
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if hasattr(obj, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
        obj.consolidate_state_dict(to=0)
        if not is_main:
            return None
    state = obj
    if is_stateful(obj) and not isinstance(obj, nn.Parameter):
        state = wrappers.bare_state_dict(obj) if isinstance(obj, nn.Module) else obj.state_dict()
    copied = copies.Copied()

    def portable(item: Any, path: str) -> Any:
        if isinstance(item, torch.Tensor):
            item = _whole(item.detach())
            return copied.to_cpu(item) if is_main else None
        if "numpy" in sys.modules and isinstance(item, sys.modules["numpy"].generic):
            return item.item()
        if type(item) not in _PLAIN and not _loads_safely(item):
            raise TypeError(
                f"{path} is a {type(item).__name__}, which torch.load(weights_only=True) would refuse. Save tensors, "
                "numbers, text, and lists and dicts of them, or an object with state_dict and load_state_dict."
            )
        return item

    return _map(state, portable, name)


def _loads_safely(item: Any) -> bool:
    with contextlib.suppress(Exception):
        torch.save(item, file := io.BytesIO())
        file.seek(0)
        torch.load(file, weights_only=True)
        return True
    return False


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def _map(item: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    if type(item) in (list, tuple):
        return type(item)(_map(each, change, f"{path}[{at}]") for at, each in enumerate(item))
    if not isinstance(item, dict):
        return change(item, path)
    mapped: Any = copy.copy(item) if type(item).__name__ in ("OrderedDict", "Counter") else {}  # with its _metadata
    for key, value in item.items():
        new_key = _map(key, change, f"A key of {path}")
        mapped.pop(key, None)
        mapped[new_key] = _map(value, change, f"{path}[{key!r}]")
    return mapped


def own_copy(saved: Any) -> Any:
    """The checkpoint's tensors are mapped from its file."""
    return _map(saved, lambda item, _: item.clone() if isinstance(item, torch.Tensor) else item)


def check_fit(name: str, obj: Any, saved: Any, owner: str = "The checkpoint") -> None:
    """Before anything is loaded, since `load_state_dict` fails only after loading what fits."""
    if not isinstance(obj, nn.Module):
        return
    own = wrappers.bare_state_dict(obj)
    theirs = saved if isinstance(saved, Mapping) else {}
    shaped = (key for key in own if key in theirs and torch.is_tensor(own[key]) and not nn.parameter.is_lazy(own[key]))
    wrong = [*(own.keys() ^ theirs.keys()), *(key for key in shaped if own[key].shape != theirs[key].shape)]
    if wrong:
        raise ValueError(
            f"{owner}'s {name!r} does not fit this model, at {', '.join(sorted(wrong)[:4])}. Nothing was "
            "loaded. Build the model as it was."
        )


def load_into(obj: Any, saved: Any) -> None:
    if isinstance(obj, torch.Generator):
        obj.set_state(saved.clone())
    elif isinstance(obj, nn.Parameter):
        obj.detach().copy_(_shard_like(obj, saved))
    elif isinstance(obj, nn.Module):
        _load_model(wrappers.unwrap(obj), saved)
    elif isinstance(obj, torch.optim.Optimizer):
        _load_optimizer(obj, own_copy(saved))
    else:
        obj.load_state_dict(own_copy(saved))


def _load_model(model: nn.Module, saved: Any) -> None:
    own, bare = model.state_dict(), wrappers.bare_state_dict(model)
    for (key, tensor), bare_key in zip(list(own.items()), bare, strict=True):
        own[key] = _shard_like(tensor, saved[bare_key])
    model.load_state_dict(own)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [each for group in saved["param_groups"] for each in group["params"]]
    for number, parameter in zip(numbers, parameters, strict=False):
        state = saved["state"].get(number, {})
        state.update({name: _shard_like(parameter, value) for name, value in state.items()})
    optimizer.load_state_dict(saved)


def _shard_like(model: Any, whole: Any) -> Any:
    if not _is_sharded(model) or not torch.is_tensor(whole) or whole.shape != model.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(model.device), model.device_mesh, model.placements)
