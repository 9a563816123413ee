"""An operator of `torch.library.custom_op`. It is registered with the process, so the receiver registers it anew."""

from __future__ import annotations

import importlib
from typing import Any

from nbddp._compat import internals
from nbddp._transfer.state import code

_FUNCTIONS = ("_abstract_fn", "_setup_context_fn", "_backward_fn")


def reduce(operator: Any) -> tuple[Any, ...]:
    parts = [internals.find(operator, name) for name in ("_namespace", "_name", "_schema", "_init_fn")]
    if None in parts:
        raise TypeError("this torch keeps an operator in another form; define it under @nbddp.rank_setup")
    if not code.is_notebooks_function(parts[-1]):
        return _find, (parts[-1].__module__, f"{parts[0]}::{parts[1]}")
    fields = {name: internals.find(operator, name) for name in _FUNCTIONS}
    registered = (internals.find(operator, name) for name in ("_backend_fns", "_torch_dispatch_fns", "_vmap_fn"))
    return type(operator), tuple(parts), (fields, *registered), None, None, _register


def _find(module: str, name: str) -> Any:
    importlib.import_module(module)
    return importlib.import_module("torch._library.custom_ops").OPDEFS[name]


def _register(operator: Any, state: tuple[Any, ...]) -> None:
    fields, kernels, for_subclasses, for_vmap = state
    vars(operator).update(fields)
    for device, kernel in kernels.items():
        operator.register_kernel(device, kernel)
    for cls, function in (for_subclasses or {}).items():
        operator.register_torch_dispatch(cls, function)
    if for_vmap is not None:
        operator.register_vmap(for_vmap)
