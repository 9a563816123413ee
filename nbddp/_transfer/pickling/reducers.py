"""Everyday objects that pickle gets wrong: by failing, or by dropping part of them without a word."""

from __future__ import annotations

import collections
import copyreg
import functools
import gc
import importlib
import io
import operator
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from nbddp._compat import internals
from nbddp._transfer.memory import tensors
from nbddp._transfer.pickling import custom_ops, exceptions, per_process, subclasses, wrappers
from nbddp._transfer.pickling.default_state import set_attributes
from nbddp._transfer.state import code

Reducer = Callable[[Any], tuple[Any, ...] | None]  # None leaves the object to pickle

_new = getattr(copyreg, "__newobj__")  # noqa: B009
_LRU_CACHE = type(functools.lru_cache(len))
DICT_VIEWS = {
    type(getattr(table, name)()): getattr(type(table), name)
    for table in (dict[Any, Any](), collections.OrderedDict[Any, Any]())
    for name in ("keys", "values", "items")
}

# These would arrive broken or not at all, and a copy of some would close a descriptor of the receiver's.
_BOUND_TO_PROCESS = {
    "_io._IOBase",
    "multiprocessing.connection._ConnectionBase",
    "multiprocessing.process.BaseProcess",
    "multiprocessing.pool.Pool",
    "subprocess.Popen",
    "tempfile._TemporaryFileWrapper",
    "threading.Thread",
    "tqdm.std.tqdm",
    "ipywidgets.widgets.widget.Widget",
    "IPython.core.interactiveshell.InteractiveShell",
    "torch.utils.tensorboard.writer.SummaryWriter",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
}

# Each notes, as it is made, which rank of how many it is on.
KNOW_THEIR_RANK = {
    *("accelerate.accelerator.Accelerator", "accelerate.state.AcceleratorState", "accelerate.state.PartialState"),
    *("accelerate.optimizer.AcceleratedOptimizer", "accelerate.scheduler.AcceleratedScheduler"),
    *("accelerate.data_loader.DataLoaderAdapter", "accelerate.state.GradientState"),
    *("transformers.trainer.Trainer", "transformers.training_args.TrainingArguments"),
    *("lightning.pytorch.trainer.trainer.Trainer", "pytorch_lightning.trainer.trainer.Trainer"),
    *("lightning.fabric.fabric.Fabric", "lightning_fabric.fabric.Fabric"),
    *("lightning.fabric.strategies.strategy.Strategy", "lightning_fabric.strategies.strategy.Strategy"),
}


def lineage(cls: type) -> set[str]:
    return {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}


def is_made_plainly(cls: Any) -> bool:
    return cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__


def keeps_plain_state(cls: type) -> bool:
    """A module or optimizer whose attributes are its whole state, whatever torch's pickling drops."""
    if any(base.__name__ == "LightningDataModule" for base in cls.__mro__):
        return is_made_plainly(cls) and not any("__getstate__" in vars(base) for base in cls.__mro__[:-1])
    if not issubclass(cls, (nn.Module, torch.optim.Optimizer)) or issubclass(cls, torch.jit.ScriptModule):
        return False
    if not is_made_plainly(cls):
        return False
    owner: Any = cls.__getstate__
    # The first drops `Module.compile`, the second a subclass's attributes, and the third just raises.
    return owner in (nn.Module.__getstate__, torch.optim.Optimizer.__getstate__) or (
        owner.__module__ == "torch.nn.utils.parametrize"
    )


_chosen: weakref.WeakKeyDictionary[type, Reducer | None] = weakref.WeakKeyDictionary()


def reducer_for(cls: type) -> Reducer | None:
    if cls not in _chosen:
        _chosen[cls] = _choose(cls)
    return _chosen[cls]


def _choose(cls: type) -> Reducer | None:
    if issubclass(cls, types.ModuleType):
        return _module
    if cls is memoryview:
        return lambda view: (_memoryview, (bytes(view) if view.readonly else bytearray(view), view.format, view.shape))
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls in DICT_VIEWS:  # cloudpickle would make a view of a copy
        return lambda view: (DICT_VIEWS[cls], tuple(gc.get_referents(view)))
    if issubclass(cls, BaseException) and exceptions.would_run_init(cls):
        return exceptions.reduce
    names = lineage(cls)
    if names & (_BOUND_TO_PROCESS | KNOW_THEIR_RANK) and not issubclass(cls, (io.BytesIO, io.StringIO)):
        return _stream
    if keeps_plain_state(cls):
        return by_attributes
    if issubclass(cls, nn.Module) and is_made_plainly(cls) and not issubclass(cls, torch.jit.ScriptModule):
        return _module_with_own_state
    if "torch._library.custom_ops.CustomOpDef" in names:
        return custom_ops.reduce
    if issubclass(cls, DataLoader) and cls.__getstate__ is object.__getstate__:
        return _data_loader
    if issubclass(cls, torch.jit.ScriptModule):
        return _script_module
    if "numpy.memmap" in names:
        return tensors.reduce_memmap
    if "triton.runtime.jit.JITFunction" in names:
        return _triton_kernel
    if (base := subclasses.builtin_under(cls)) is not None:
        return lambda obj: without_lookups(obj) if _is_own_dict(obj) else subclasses.reduce(obj, base)
    if subclasses.is_array(cls):
        return subclasses.reduce_array
    if (
        is_made_plainly(cls)
        and not hasattr(cls, "__setstate__")
        and (issubclass(cls, dict) or hasattr(cls, "__getattr__"))
    ):
        return without_lookups
    return None


def _memoryview(data: bytes, item_format: Any, shape: tuple[int, ...]) -> memoryview:
    """cloudpickle would give bytes."""
    return memoryview(data).cast(item_format, shape) if data else memoryview(data)


def _module(module: types.ModuleType) -> tuple[Any, ...] | None:
    # Also subclasses, such as torch.backends.cudnn and the lazy modules of transformers.
    name = module.__name__
    if name in sys.modules:
        return importlib.import_module, (name,)
    if name == "torch.ops":
        return getattr, (torch, "ops")
    return None


def _stream(obj: Any) -> tuple[Any, ...]:
    for name in ("stdout", "stderr"):
        if obj is getattr(sys, name) or obj is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    raise TypeError("it belongs to the process that made it")


def by_attributes(obj: Any) -> tuple[Any, ...]:
    cls, attributes = wrappers.bare_state(obj)
    setter = None if hasattr(cls, "__setstate__") else set_attributes
    return _blank, (cls,), per_process.for_a_copy(attributes), None, None, setter


def _module_with_own_state(module: nn.Module) -> tuple[Any, ...]:
    state = module.__getstate__()
    if type(state) is not dict:  # as with quantized layers, whose __setstate__ takes an initialised module for granted
        return _blank_module, (type(module),), state
    return _new, (type(module),), per_process.for_a_copy(per_process.without(module, dict(state)))


def _blank_module(cls: type[nn.Module]) -> nn.Module:
    nn.Module.__init__(module := object.__new__(cls))
    return module


def without_lookups(obj: Any) -> tuple[Any, ...] | None:
    """Pickle would ask the empty object for `__setstate__`, and a `__getattr__` that forwards would never end."""
    make, arguments, state, items, pairs = (*object.__reduce_ex__(obj, 2), None, None, None)[:5]
    if _is_own_dict(obj):
        return _own_dict, (type(obj),), None, None, pairs
    return (make, arguments, state, items, pairs, set_attributes) if hasattr(type(obj), "__getattr__") else None


def _is_own_dict(obj: Any) -> bool:
    return bool(type(obj).__dictoffset__) and object.__getattribute__(obj, "__dict__") is obj


def _own_dict(cls: type) -> Any:
    made: Any = dict.__new__(cls)
    object.__setattr__(made, "__dict__", made)
    return made


def _generator(generator: types.GeneratorType[Any, Any, Any]) -> tuple[Any, ...] | None:
    return (_used_up, ()) if generator.gi_frame is None else None


def _used_up() -> Any:
    list(generator := (each for each in range(0)))
    return generator


def _blank(cls: type) -> Any:
    return object.__new__(cls)


def _data_loader(loader: DataLoader[Any]) -> tuple[Any, ...]:
    return _blank, (type(loader),), {**vars(loader), "_iterator": None}  # persistent workers stay behind


def _weak_reference(reference: weakref.ref[Any]) -> tuple[Any, ...]:
    return _weakly, (reference(),)


def _weakly(target: Any) -> weakref.ref[Any]:
    return weakref.ref(set() if target is None else target)


def _keyed_reference(reference: Any) -> tuple[Any, ...]:
    """An entry of a `WeakValueDictionary`."""
    return _weakly_under, (reference(), reference.key)


def _weakly_under(target: Any, key: Any) -> weakref.ref[Any]:
    return weakref.KeyedRef(set() if target is None else target, lambda _: None, key)


def _lru_cache(cached: Any) -> tuple[Any, ...] | None:
    return None if code.importable(cached) else (_cache, (cached.__wrapped__, cached.cache_parameters()))


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(descriptor: Any) -> tuple[Any, ...]:
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


def _new_type(new_type: Any) -> tuple[Any, ...] | None:
    return None if code.importable(new_type) else (typing.NewType, (new_type.__name__, new_type.__supertype__))


def _operator(op: Any) -> tuple[Any, ...]:
    return _find_operator, (str(op),)


def _find_operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _triton_kernel(kernel: Any) -> tuple[Any, ...]:
    return type(kernel), (kernel.fn,)


def script_tensors(module: torch.jit.ScriptModule) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def script_state(module: torch.jit.ScriptModule) -> tuple[dict[str, torch.Tensor], dict[str, bool]]:
    modes = {name: inner.training for name, inner in module.named_modules() if hasattr(inner, "training")}
    return script_tensors(module), modes


def set_script_state(module: Any, state: tuple[dict[str, torch.Tensor], dict[str, bool]]) -> None:
    inner = dict(module.named_modules(remove_duplicate=False))
    for path, tensor in state[0].items():
        owner, _, name = path.rpartition(".")
        internals.find(inner[owner], "_c.setattr", functools.partial(setattr, inner[owner]))(name, tensor)
    for path, training in state[1].items():
        inner[path].training = training


def _script_module(module: torch.jit.ScriptModule) -> tuple[Any, ...]:
    # The tensors go again beside the archive, so that an optimizer still points at the module's own.
    archive = io.BytesIO()
    torch.jit.save(module, archive)
    return _load_script, (archive.getvalue(),), script_state(module), None, None, set_script_state


def _load_script(archive: bytes) -> Any:
    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def _script_function(function: Any) -> tuple[Any, ...]:
    return _load_script_function, (function.name, function.save_to_buffer())


def _load_script_function(name: str, archive: bytes) -> Any:
    # An archive loads as a module, which other TorchScript could not call. Without its `self`, the
    # module's method is the function again.
    module, from_graph = _load_script(archive), internals.find(torch, "_C._create_function_from_graph")
    if from_graph is None:
        return module
    graph = module.forward.inlined_graph
    graph.eraseInput(0)
    return from_graph(name, graph)


_BY_TYPE: dict[Any, Reducer] = {
    types.CodeType: code.reduce_code,
    types.CellType: code.reduce_cell,
    types.GeneratorType: _generator,
    weakref.ref: _weak_reference,
    weakref.KeyedRef: _keyed_reference,
    _LRU_CACHE: _lru_cache,
    functools.cached_property: _cached_property,
    typing.NewType: _new_type,
    **{cls: _operator for name in ("OpOverload", "OpOverloadPacket") if (cls := internals.find(torch, f"_ops.{name}"))},
    torch.jit.ScriptFunction: _script_function,
}
