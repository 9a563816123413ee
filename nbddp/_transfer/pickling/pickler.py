"""The pickler and the unpickler: cloudpickle for structure, a segment for the bytes of tensors."""

from __future__ import annotations

import pickle
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from nbddp._compat import cell_files, internals
from nbddp._devices import accelerator
from nbddp._transfer.memory import buffers, tensors
from nbddp._transfer.memory.buffers import CPU, Memory
from nbddp._transfer.memory.segment import MAPPED_FROM, Segment, Span
from nbddp._transfer.pickling import class_hooks, classes, optimizers, per_process, reducers, sentinels, wrappers
from nbddp._transfer.state import code


class _Loader:
    """Stands, in a pickle, for the `Unpickler` that reads it."""


class _Namespace:
    """Stands, in a pickle, for the receiver's `__main__`."""


_LOADER = _Loader()
_NAMESPACE = _Namespace()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Subclasses say where memory goes, and which objects the receiver already has."""

    def __init__(self, file: Any, *, to_ranks: bool, bindings: Mapping[str, Any] | None = None) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.to_ranks = to_ranks
        self.latest: Any = None  # after an error, the object that caused it
        self.imports: dict[str, None] = {}  # that loading and running this will make, in order
        self._bindings = bindings or {}
        self._reducers: dict[type, reducers.Reducer | None] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._classes: dict[type, int] = {}

    def locate(self, buffer: Memory) -> tuple[str, Any]:
        """The name of the `Unpickler` method that loads this memory, and that method's argument."""
        raise NotImplementedError

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType:
            return self._function(obj)
        if issubclass(cls, type):
            return self._class(obj)
        self.latest = obj
        if cls is types.CodeType:
            self.imports.update(dict.fromkeys(code.uses(obj).imports))
        elif issubclass(cls, types.ModuleType):
            self.imports[obj.__name__] = None
        if per_process.has_left_out(obj):
            return reducers.by_attributes(obj)
        if cls not in self._reducers:
            self._reducers[cls] = self._reducer_for(cls)
        reducer = self._reducers[cls]
        return (reducer and reducer(obj)) or NotImplemented

    def reduce(self, obj: Any) -> Any:
        """What pickle would make of this one object."""
        reduced = self.reducer_override(obj)
        if reduced is not NotImplemented:
            return reduced
        registered = self.dispatch_table.get(type(obj))
        return registered(obj) if registered else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _reducer_for(self, cls: type) -> reducers.Reducer | None:
        # Plain functions, not bound methods: a cycle through `self` would keep the memo's objects alive.
        this: Any = weakref.ref(self)
        if cls is Memory:
            return lambda buffer: (_call, (_LOADER, *this().locate(buffer), buffer.belongs_on_gpu))
        if cls is _Loader or cls is _Namespace:
            return lambda _: (_the_loader if cls is _Loader else code.namespace, ())
        if cls is torch.device and self.to_ranks:
            return lambda device: (_call, (_LOADER, "device", str(device)))
        if issubclass(cls, torch.Tensor):
            return _tensor
        if issubclass(cls, (torch.UntypedStorage, torch.TypedStorage)):
            return _storage
        if tensors.is_array_type(cls):
            return _array
        if wrappers.inner_name(cls):
            return lambda wrapper: this()._wrapper(wrapper)
        reducer = reducers.reducer_for(cls)
        if cls is object or sentinels.of_class(cls):
            return lambda obj: (
                (sentinels.by_name, home) if (home := sentinels.home_of(obj)) else reducer and reducer(obj)
            )
        return reducer

    def _wrapper(self, wrapper: Any) -> tuple[Any, ...]:
        if type(wrapper).__module__.startswith("accelerate") and (self.to_ranks or wrappers.inner_of(wrapper) is None):
            raise TypeError("it belongs to the process that made it")
        compiled = wrappers.reduce_compiled(wrapper) if self.to_ranks else None
        if compiled is not None:
            return compiled
        if self.to_ranks and isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            raise TypeError("it belongs to the kernel's own process group; send its `.module`")
        if self.to_ranks and isinstance(wrapper, wrappers.Transparent):
            return wrapper._reduce_for_ranks()
        if self.to_ranks:
            return _data_parallel, (wrapper.module, vars(wrapper).get("dim", 0))
        return wrappers.same, (wrappers.inner_of(wrapper),)

    def _function(self, function: types.FunctionType) -> Any:
        if code.importable(function):
            self.imports[function.__module__] = None
            return optimizers.reduce_hooked_step(function) or NotImplemented
        if wrappers.compiled_from(function) is not None:
            return self._wrapper(function)
        scope: Any = code.library_of(function)
        bindings = {}
        if function.__globals__ is code.namespace():
            scope = _NAMESPACE
            reads = code.uses(function.__code__).reads
            bindings = {name: self._bindings[name] for name in reads if name in self._bindings}
        elif scope is None:
            identity = {key: function.__globals__.get(key) for key in ("__name__", "__package__", "__file__")}
            scope = self._scopes.setdefault(id(function.__globals__), identity)
            bindings = code.globals_read(function)
        source = cell_files.source(function.__code__.co_filename)
        return code.reduce_function(function, scope, bindings, source)

    def _class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) == 2:
            self.imports[str(cls.__module__)] = None
            return reduced
        make, arguments, *rest = classes.completed(cls, reduced)
        number = self._classes.setdefault(cls, len(self._classes))
        return _call, (_LOADER, "empty_class", number, make, arguments), *rest


def _the_loader() -> None:
    raise pickle.UnpicklingError("this pickle needs nbddp's own unpickler")


def _call(loader: Unpickler, method: str, *arguments: Any) -> Any:
    return getattr(loader, method)(*arguments)


def call_loader(method: str, *arguments: Any) -> tuple[Any, ...]:
    """What reduces to the result of a method of the `Unpickler`."""
    return _call, (_LOADER, method, *arguments)


def _tensor(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if type(tensor).__name__ == "DTensor":
        raise TypeError("it is sharded over the ranks; its `full_tensor()` is not")
    if not tensors.is_dense(tensor):
        return tensors.reduce_sparse(tensor)
    buffer, view, requires_grad, grad = tensors.take_apart(tensor)
    with tensors.plain_torch():
        on_gpu = tensor.device != CPU
    made = _call, (_LOADER, "tensor", type(tensor), buffer, tuple(view), requires_grad, on_gpu)
    state = grad, dict(vars(tensor)), tensors.hooks_of(tensor)
    if grad is None and not state[1] and not state[2]:
        return made
    return *made, state, None, None, tensors.finish_tensor


def _storage(storage: Any) -> tuple[Any, ...]:
    typed = isinstance(storage, torch.TypedStorage)
    with warnings.catch_warnings(action="ignore"):  # that typed storages are deprecated, as the user has been told
        untyped = storage.untyped() if typed else storage
    return _storage_of, (Memory.of(untyped) if untyped.nbytes() else None, storage.dtype if typed else None)


def _storage_of(buffer: Memory | None, dtype: torch.dtype | None) -> Any:
    untyped = buffer.storage() if buffer is not None else torch.UntypedStorage(0, device=CPU)
    with warnings.catch_warnings(action="ignore"):
        return untyped if dtype is None else torch.TypedStorage(wrap_storage=untyped, dtype=dtype)


def _array(array: Any) -> tuple[Any, ...] | None:
    parts = tensors.take_array_apart(array)
    return parts and (tensors.array_onto, parts)


def _data_parallel(module: torch.nn.Module, dim: int) -> Any:
    if (own := accelerator.current()) != CPU:
        return torch.nn.DataParallel(module, [own.index], dim=dim)
    wrapper: Any = torch.nn.DataParallel(torch.nn.Identity(), dim=dim)  # it might move the model to a device
    wrapper.module, wrapper.device_ids = module, []
    return wrapper


@dataclass
class Arrival:
    """A dense tensor that was just loaded."""

    tensor: torch.Tensor
    memory: Memory | None
    view: tensors.View
    was_on_gpu: bool


class Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: Any,
        segment: Segment,
        *,
        gpu: torch.device = CPU,
        copy: bool = False,
        known: Callable[[int], Any] | None = None,
        earlier: Segment | None = None,
    ) -> None:
        """What was on a GPU arrives on `gpu`. Large buffers are mapped, unless `copy` is set.

        `known` finds an object by its key. `earlier` is the segment that this process sent before.
        """
        super().__init__(file)
        self.gpu = gpu
        self.arrivals: dict[int, Arrival] = {}  # by the tensor's id
        self.new_memory: dict[Memory, Span] = {}
        # If this is a list, gradients that would have to move to a device go into it, each with its tensor.
        self.held_back: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self.segment = segment
        self._copy = copy
        self._known = known
        self._earlier = earlier
        self._mappings: dict[Segment, memoryview] = {}
        self._classes: dict[int, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _the_loader.__name__):
            return weakref.ref(self)
        return super().find_class(module, name)

    def persistent_load(self, key: int) -> Any:
        assert self._known is not None
        return self._known(key)

    def empty_class(self, number: int, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        """A class that its base refers to is pickled twice, and must be made once."""
        if number not in self._classes:
            self._classes[number] = class_hooks.make_empty(make, arguments)
        return self._classes[number]

    def memory_here(self, span: Span, was_on_gpu: bool) -> Memory:
        return self._memory(self.segment, span, was_on_gpu)

    def memory_as_sent(self, span: Span, was_on_gpu: bool) -> Memory:
        assert self._earlier is not None
        return self._memory(self._earlier, span, was_on_gpu)

    def memory_within(self, place: tuple[Memory, int, int], was_on_gpu: bool) -> Memory:
        outer, offset, length = place
        return Memory.of(outer.storage()[offset : offset + length])

    def _memory(self, segment: Segment, span: Span, was_on_gpu: bool) -> Memory:
        device = self.gpu if was_on_gpu else CPU
        if self._copy or device != CPU or span[1] < MAPPED_FROM:
            buffer = buffers.copied(segment, span, device)
        else:
            if segment not in self._mappings:
                self._mappings[segment] = segment.map()
            segment.keep(span)
            buffer = buffers.mapped(self._mappings[segment], span)
        if was_on_gpu and device == CPU and self._copy:
            buffer.note_from_gpu()
        self.new_memory[buffer] = span
        return buffer

    def tensor(
        self, cls: type[torch.Tensor], buffer: Memory | None, view: Any, requires_grad: bool, on_gpu: bool
    ) -> torch.Tensor:
        view = tensors.View(*view)
        with tensors.plain_torch():
            data = tensors.view_onto(buffer, view, self.gpu if on_gpu else CPU)
            if cls is torch.Tensor:
                tensor = data.requires_grad_(requires_grad)
            elif (make := internals.find(torch.Tensor, "_make_subclass")) is not None:
                tensor = make(cls, data, requires_grad)
            else:
                tensor = data.as_subclass(cls).requires_grad_(requires_grad)
        if buffer is not None and issubclass(cls, torch.nn.Parameter):
            buffer.often_rewritten = True
        self.arrivals[id(tensor)] = Arrival(tensor, buffer, view, on_gpu)
        return tensor

    def move(self, tensor: Any, device: torch.device) -> None:
        """Move a tensor that has just arrived, and that lives in new memory. Views stay views."""
        arrival = self.arrivals.get(id(tensor))
        if arrival is None or arrival.view.meta or tensor.device == device:
            return
        if arrival.memory in self.new_memory and arrival.memory.device == CPU:
            arrival.memory.move_to(device)
        with tensors.plain_torch():
            grad, tensor.grad = tensor.grad, None
            tensor.data = tensors.view_onto(arrival.memory, arrival.view, device)
            self.move(grad, tensor.device)
            tensor.grad = grad if grad is None else grad.to(tensor.device)

    def device(self, name: str) -> torch.device:
        """A notebook's device with an index means "my GPU", on whichever rank it is used."""
        device = torch.device(name)
        is_generic = device.index is None and device.type == self.gpu.type
        return self.gpu if accelerator.is_device(device) and not is_generic else device
