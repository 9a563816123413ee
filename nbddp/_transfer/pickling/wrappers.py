"""What a rank puts around a model or a function to run it. The notebook gets back what is inside."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbddp._compat import internals
from nbddp._transfer.pickling import per_process
from nbddp._transfer.state import glance

LOCAL = "_nbddp_local"
ORIGIN = "_nbddp_origin"  # on accelerate's loader, the one that it was made from
_ACCELERATES = {
    "accelerate.optimizer": {"AcceleratedOptimizer": "optimizer"},
    "accelerate.scheduler": {"AcceleratedScheduler": "scheduler"},
    "accelerate.data_loader": {"DataLoaderShard": ORIGIN, "DataLoaderDispatcher": ORIGIN},
}


class Transparent(nn.Module):
    """A wrapper whose `state_dict` has the keys of the model in `.module`."""

    module: nn.Module

    def _reduce_for_ranks(self) -> tuple[Any, ...]:
        raise NotImplementedError


@dataclass
class Local:
    """What a rank keeps on a module, under `LOCAL`. No copy of the module has it."""

    wrapper: Transparent | None = None
    original_class: type | None = None
    added: tuple[str, ...] = ()
    replicated: bool = False  # it was wrapped in DDP, so it is meant to be the same on all ranks
    steps_alone: bool = False  # since it was wrapped, its ranks have made steps of their own on purpose
    records: dict[Any, Any] = field(default_factory=dict)  # of its training in this job
    gradient_order: list[int] | None = None  # from a checkpoint, for the next wrapper's buckets

    # For a sharded model: see `_rank/sharded/`.
    shards: dict[str, Any] = field(default_factory=dict)  # of its own parameters, by name
    sharding: Any = None  # what `prepare` applied
    fsdp_options: dict[str, Any] | None = None  # of the user's own call of `fully_shard`
    hooks_when_whole: set[int] = field(default_factory=set)
    parked: Any = None

    keeper: object = None  # sees the model's end, to save its weights

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def local_of(module: nn.Module) -> Local:
    if vars(module).get(LOCAL) is None:
        vars(module)[LOCAL] = Local()
    local: Local = vars(module)[LOCAL]
    return local


def bare_state(obj: Any) -> tuple[type, dict[str, Any]]:
    """An instance's class and attributes, as they would be had `prepare` never touched it."""
    attributes = per_process.without(obj, dict(vars(obj)))
    local = attributes.pop(LOCAL, None)
    if local is None or local.original_class is None:
        return type(obj), attributes
    return local.original_class, {name: value for name, value in attributes.items() if name not in local.added}


def inner_name(cls: type) -> str | None:
    """The attribute in which a wrapper class keeps its model, or None for any other class."""
    if issubclass(cls, (nn.parallel.DistributedDataParallel, nn.DataParallel, Transparent)):
        return "module"
    if cls.__module__ in _ACCELERATES and cls.__name__ in _ACCELERATES[cls.__module__]:
        return _ACCELERATES[cls.__module__][cls.__name__]
    return "_orig_mod" if issubclass(cls, _of_dynamo("OptimizedModule")) else None


def _of_dynamo(name: str) -> Any:
    """One of its classes. While it is not imported, nothing is an instance of the result."""
    return internals.find(sys.modules.get("torch._dynamo.eval_frame"), name, ())


def compiled_from(function: Any) -> Any:
    """What `torch.compile` made this function from, or None."""
    if type(function) is not types.FunctionType:
        return None
    # functools.wraps copies dynamo's attributes to outer wrappers, so go by the code.
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    return vars(function).get("_torchdynamo_orig_callable")


def inner_of(obj: Any) -> Any:
    """What a wrapper wraps, or None."""
    name = inner_name(type(obj))
    if name is None:
        return compiled_from(obj)
    return vars(obj).get("_modules", vars(obj)).get(name)


def unwrap(obj: Any) -> Any:
    while (inner := inner_of(obj)) is not None:
        obj = inner
    return obj


def not_submodules(objects: Sequence[Any]) -> list[Any]:
    """Those that are no child of a module among them."""
    children = {id(child) for obj in objects if isinstance(obj, nn.Module) for child in obj._modules.values()}
    return [obj for obj in objects if id(obj) not in children]


def places_in(holder: Any) -> dict[str | int, Any]:
    """Where an object can hold a model: its items if it is a list or a dict, and else its attributes."""
    if type(holder) is list:
        return dict(enumerate(holder))
    own = (
        holder
        if isinstance(holder, dict)
        else {**glance.attributes(holder), **glance.attributes(holder).get("_modules", {})}
    )
    return {name: value for name, value in own.items() if type(name) in (str, int)}


def keep_wrapper(old: Any, new: Any) -> Any:
    """The notebook has the bare model where a rank has its wrapper, so getting that back is no change."""
    return old if old is not new and may_wrap(type(old)) and unwrap(old) is new else new


def may_wrap(cls: type) -> bool:
    return issubclass(cls, (nn.Module, types.FunctionType)) or cls.__module__ in _ACCELERATES


def bare_state_dict(model: nn.Module, *, keep_vars: bool = False) -> dict[str, Any]:
    """`state_dict()`, without the parts of its keys that wrappers add, at any depth."""
    model = unwrap(model)
    state: dict[str, Any] = model.state_dict(keep_vars=True) if keep_vars else model.state_dict()
    if not any(inner_name(type(module)) for module in model.modules()):
        return state
    return {_bare_key(model, key): value for key, value in state.items()}


def saved_key(model: nn.Module, name: str) -> str:
    """The key in `bare_state_dict` for a name from `unwrap(model).named_parameters()`."""
    module, kept = unwrap(model), []
    for part in name.split("."):
        if part not in (inner_name(type(module)), "_checkpoint_wrapped_module"):
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)


def frozen_keys(model: nn.Module) -> list[str]:
    """Those of a base under parts that train. A model with no such part is more likely an average that changes."""
    named = list(unwrap(model).named_parameters(remove_duplicate=False))
    frozen = [name for name, each in named if not each.requires_grad]
    return [saved_key(model, name) for name in frozen] if len(frozen) < len(named) else []


def _bare_key(module: Any, key: str) -> str:
    kept, parts = [], key.split(".")
    while parts:
        name = inner_name(type(module))
        if name is None:
            kept.append(parts.pop(0))
            module = getattr(module, "_modules", {}).get(kept[-1])
            continue
        if not isinstance(module, Transparent) and parts[0] == name:
            del parts[0]
        module = module._modules[name]
    return ".".join(kept)


def same(obj: Any) -> Any:
    return obj


def compile_options(obj: Any) -> tuple[Any, bool, bool | None] | None:
    """The backend, `fullgraph` and `dynamic` of something compiled. No backend means `compiler.disable`."""
    if isinstance(obj, _of_dynamo("OptimizedModule")):
        context = internals.find(obj, "dynamo_ctx")
    elif compiled_from(obj) is not None:
        context = inspect.getclosurevars(obj).nonlocals.get("self")
    else:
        return None
    if isinstance(context, _of_dynamo("DisableContext")):
        return None, False, None
    backend, fullgraph = getattr(context, "callback", None), bool(getattr(context, "fullgraph", False))
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        while hasattr(backend, link):
            fullgraph |= bool(internals.find(backend, "_one_graph"))  # where older torch keeps it
            backend = getattr(backend, link)
    return backend or "inductor", fullgraph, internals.find(context, "_dynamic")


def reduce_compiled(obj: Any) -> tuple[Any, ...] | None:
    """Compiled code cannot travel, so compile again on arrival, with the same options."""
    options = compile_options(obj)
    return options and (_compile, (inner_of(obj), *options))


def _compile(inner: Any, backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    if backend is None:
        return torch.compiler.disable(inner)
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo")
    if (optimize := internals.find(torch, "_dynamo.optimize")) is None:
        return torch.compile(inner, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    return optimize(backend, nopython=fullgraph, dynamic=dynamic)(inner)  # `backend` is as torch.compile wrapped it
