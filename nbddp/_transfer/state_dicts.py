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

from nbddp._compat import dtensors
from nbddp._devices import copies
from nbddp._transfer.memory import buffers, tensors
from nbddp._transfer.pickling import wrappers

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def is_stateful(obj: Any) -> bool:
    has_methods = callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))
    return isinstance(obj, (torch.Generator, nn.Parameter)) or (has_methods and not isinstance(obj, type))


def raw(obj: Any, *, is_main: bool = True) -> Any:
    """Its state as it gives it: on its device, and perhaps sharded. A collective for some, so all ranks ask."""
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if hasattr(obj, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
        obj.consolidate_state_dict(to=0)
        if not is_main:
            return None
    if is_stateful(obj) and not isinstance(obj, nn.Parameter):
        return wrappers.bare_state_dict(obj) if isinstance(obj, nn.Module) else obj.state_dict()
    return obj


def of(name: str, obj: Any, *, is_main: bool = True) -> Any:
    """A collective, for what is sharded. Only rank 0's result is complete. What lies on disk stays there."""
    state = raw(obj, is_main=is_main)
    copied = copies.Copied()

    def portable(item: Any, path: str) -> Any:
        if isinstance(item, torch.Tensor):
            to_cpu = copies.to_cpu if dtensors.is_sharded(item) else copied.to_cpu  # which holds on to its source
            item = filled(dtensors.whole(item).detach())
            return to_cpu(item) if is_main else None
        if _is_on_disk(item):
            return item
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


def filled(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor or, if it is the proxy of a sharded one, the values that the ranks gather for it."""
    hollow = buffers.hollow_of(tensor.untyped_storage()) if tensors.is_dense(tensor) else None
    if hollow is None:
        return tensor
    return hollow.whole().as_strided(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _is_on_disk(item: Any) -> bool:
    """A StoredTensor, or its like."""
    return hasattr(type(item), "copy_into")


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
    """The checkpoint's tensors are mapped from its file, or not read yet."""

    def own(item: Any, _: str) -> Any:
        return item.read() if _is_on_disk(item) else item.clone() if isinstance(item, torch.Tensor) else item

    return _map(saved, own)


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
        fill(obj, saved)
    elif isinstance(obj, nn.Module):
        _load_model(wrappers.unwrap(obj), saved)
    elif isinstance(obj, torch.optim.Optimizer):
        _load_optimizer(obj, saved)
    else:
        obj.load_state_dict(own_copy(saved))


def fill(target: torch.Tensor, saved: Any) -> None:
    """In place. For a sharded tensor only this rank's part is read."""
    if _is_on_disk(saved):
        saved.copy_into(target)
    elif dtensors.is_sharded(target):
        dtensors.copy_part(target, saved)
    else:
        target.detach().copy_(saved)


def _load_model(model: nn.Module, saved: Any) -> None:
    own, bare = model.state_dict(), wrappers.bare_state_dict(model)
    for (key, tensor), bare_key in zip(list(own.items()), bare, strict=True):
        value = saved[bare_key]
        has_room = torch.is_tensor(tensor) and not nn.parameter.is_lazy(tensor)
        if dtensors.is_sharded(tensor) or (_is_on_disk(value) and has_room):
            fill(tensor, value)  # one at a time. `load_state_dict` then copies each onto itself, and runs its hooks.
        else:
            own[key] = own_copy(value) if _is_on_disk(value) or not torch.is_tensor(value) else value
    model.load_state_dict(own)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [each for group in saved["param_groups"] for each in group["params"]]
    owners, states, shards = dict(zip(numbers, parameters, strict=False)), {}, []
    for number, state in saved["state"].items():
        parameter: Any = owners.get(number)
        parts = state.items() if dtensors.is_sharded(parameter) else ()
        sharded = [name for name, each in parts if getattr(each, "shape", None) == parameter.shape]
        shards += [(parameter, name, state[name], optimizer.state.get(parameter, {}).get(name)) for name in sharded]
        states[number] = own_copy({**state, **dict.fromkeys(sharded)} if sharded else state)
    optimizer.load_state_dict({**own_copy({**saved, "state": {}}), "state": states})  # which copies what it is given
    for parameter, name, values, present in shards:
        # The state that it had is overwritten, since the device may have no room for a second.
        dtype = parameter.dtype if parameter.is_floating_point() else values.dtype  # as torch casts it
        if not dtensors.have_one_layout(parameter, present) or present.dtype != dtype:
            present = torch.empty_like(parameter.detach(), dtype=dtype)
        fill(present, values)
        optimizer.state[parameter][name] = present
