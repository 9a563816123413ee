"""`Run.load_into`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbddp._transfer import state_dicts
from nbddp._transfer.pickling import wrappers


def load(
    objects: Mapping[str, Any], models: Mapping[str, Any], trained: Sequence[str], others: Mapping[str, Any]
) -> None:
    states = {**others, **models}
    has = f"It has {', '.join([*models, *others]) or 'nothing: no optimizer stepped a model, and none changed'}."
    if not objects:
        raise TypeError(f"load_into takes objects by name, as in run.load_into(model=model). {has}")
    given_models = [name for name, obj in objects.items() if isinstance(obj, nn.Module)]
    if len(given_models) == 1 and given_models[0] not in states and len(lone := trained or list(models)) == 1:
        states[given_models[0]] = models[lone[0]]
    for name, obj in objects.items():
        if name not in states:
            raise KeyError(f"This run has no {name!r}. {has} Nothing was loaded.")
        _check(name, obj, states[name])
    with contextlib.ExitStack() as undo, torch.no_grad():
        for name, obj in objects.items():
            undo.callback(_way_back(obj))
            _put(obj, states[name])
        undo.pop_all()


def _check(name: str, obj: Any, state: Any) -> None:
    if isinstance(obj, nn.Module) and any(each.is_meta for each in obj.parameters()):
        raise ValueError(f"{name} is on the meta device, and can hold no weights. Call its to_empty first.")
    state_dicts.check_fit(name, obj, state, "The run")
    if isinstance(obj, torch.optim.Optimizer):
        fits = _fits_optimizer(obj, state)
    elif torch.is_tensor(obj):
        fits = getattr(state, "shape", None) == obj.shape
    elif isinstance(obj, (list, dict)) and not state_dicts.is_stateful(obj):
        fits = isinstance(state, list if isinstance(obj, list) else dict)
    elif not state_dicts.is_stateful(obj):
        raise TypeError(
            f"{name} is a {type(obj).__name__}, which cannot be loaded into. Give an object with load_state_dict, a "
            "tensor, a list or a dict. Nothing was loaded."
        )
    else:
        fits = isinstance(obj, torch.Generator) or isinstance(state, Mapping)
    if not fits:
        raise ValueError(f"The run's {name!r} does not fit this {type(obj).__name__}. Nothing was loaded.")


def _fits_optimizer(optimizer: torch.optim.Optimizer, state: Any) -> bool:
    """torch compares only the counts, and a wrong shape would fail at the next step."""
    groups = state.get("param_groups", ()) if isinstance(state, Mapping) else ()
    if [len(each["params"]) for each in groups] != [len(each["params"]) for each in optimizer.param_groups]:
        return False
    if any(optimizer.defaults.keys() - saved.keys() - {"differentiable", "foreach", "fused"} for saved in groups):
        return False  # another kind of optimizer
    return all(
        not (moments := [each for each in state["state"].get(number, {}).values() if _is_like(each, parameter)])
        or any(each.shape == parameter.shape or 1 in each.shape for each in moments)
        for saved, own in zip(groups, optimizer.param_groups, strict=True)
        for number, parameter in zip(saved["params"], own["params"], strict=True)
    )


def _is_like(value: Any, parameter: torch.Tensor) -> bool:
    return len(getattr(value, "shape", ())) == parameter.dim() > 0


def _way_back(obj: Any) -> Callable[[], None]:
    if isinstance(obj, torch.optim.Optimizer):  # loading replaces these, and changes nothing inside them
        return functools.partial(vars(obj).update, state=obj.state, param_groups=obj.param_groups)
    if isinstance(obj, nn.Module):
        before: Any = {key: _copy(each) for key, each in wrappers.bare_state_dict(obj).items()}
    elif torch.is_tensor(obj):
        before = _copy(obj)
    elif isinstance(obj, torch.Generator):
        before = obj.get_state()
    else:
        before = copy.deepcopy(obj.state_dict()) if state_dicts.is_stateful(obj) else copy.copy(obj)
    return functools.partial(_put, obj, before)


def _copy(value: Any) -> Any:
    is_tensor = torch.is_tensor(value) and not nn.parameter.is_lazy(value) and not value.is_meta
    return value.detach().to("cpu", copy=True) if is_tensor else value


def _put(obj: Any, state: Any) -> None:
    if torch.is_tensor(obj):
        state_dicts.fill(obj, state)
    elif state_dicts.is_stateful(obj):
        state_dicts.load_into(obj, state)
    elif isinstance(obj, list):
        obj[:] = state_dicts.own_copy(state)
    else:
        obj.clear()
        obj.update(state_dicts.own_copy(state))
