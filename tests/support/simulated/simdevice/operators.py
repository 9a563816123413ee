"""Each operator runs its CPU kernel on CPU views of the device's memory."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from simdevice import batchnorm, faults
from simdevice.memory import (
    _AS_CPU,
    _C,
    _CPU,
    _TO_DEVICE,
    _TO_HOST,
    _UNPINNED,
    _counts,
    _follow,
    _host,
    _index,
    _on_device,
    _place,
    _relabel,
    _state,
    _use,
)

_CHECKED_BY_AN_ASSERT = {"aten::index_select", "aten::nll_loss_forward"}
_INDEXING = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}  # their indices may be on the CPU


def _device_for(op: Any, given: dict[str, Any]) -> torch.device:
    """The one device of an operator's arguments, by CUDA's rules."""
    devices, uploads = [], 0
    for argument in op._schema.arguments:
        for each in tree_leaves(given.get(argument.name)):
            if isinstance(each, torch.Generator):
                raise RuntimeError(f"Expected a 'sim' device type for generator but found '{each.device.type}'")
            if isinstance(each, Tensor):
                if each.is_cpu and argument.name == "indices" and op._schema.name in _INDEXING:
                    uploads += each.nbytes
                elif not each.is_cpu or each.dim() or argument.is_write:
                    devices.append(each.device)
    if len(set(devices)) > 1:
        found = " and ".join(sorted(set(map(str, devices))))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} (in {op})")
    _counts[0][_TO_DEVICE] += uploads
    return torch.device("sim", _index(given.get("device") or (devices[0] if devices else None)))


def _generator(device: Any) -> torch.Generator:
    _use()
    if (index := _index(device)) not in _state.generators:
        _state.generators[index] = torch.Generator()
    if index in _state.seeds:
        _state.generators[index].manual_seed(_state.seeds.pop(index))
    return _state.generators[index]


def _with_generator(generator: torch.Generator, call: Callable[[], Any]) -> Any:
    """Not every random operator takes a generator, so the CPU's stands in."""
    cpu_state = torch.get_rng_state()
    try:
        torch.set_rng_state(generator.get_state())
        return call()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")


def _summing_in_float32(call: functools.partial) -> Tensor:
    """As a GPU does. On most CPUs it is also a hundred times faster."""
    return call.func(*(each.float() for each in call.args), **call.keywords).to(call.args[0].dtype)


def _fallback(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = {**{each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}, **kwargs}
    device = _device_for(op, given)
    originals: dict[int, Tensor] = {}  # by the id of the CPU view
    storages: dict[int, UntypedStorage] = {}  # by the CPU storage

    def down(tensor: Tensor) -> Tensor:
        originals[id(host := _host(tensor))] = tensor
        if not tensor.is_cpu:
            storages[host.untyped_storage()._cdata] = tensor.untyped_storage()
        return host

    def up(host: Tensor) -> Tensor:
        if id(host) in originals:
            return originals[id(host)]
        if (key := host.untyped_storage()._cdata) not in storages:
            storages[key] = _on_device(host.untyped_storage(), device.index)
        return _place(_relabel(torch.empty(0, dtype=host.dtype), device.index), storages[key], host)

    given = tree_map_only(Tensor, down, given | ({"device": _CPU} if "device" in given else {}))
    # A number that torch had wrapped in a tensor arrives bare, and may then need another overload.
    bare = any(str(each.type) == "Tensor" and not torch.is_tensor(given[each.name]) for each in op._schema.arguments)
    values = list(given.values())
    call = functools.partial(op.overloadpacket if bare else op, *values[: len(args)], **{k: given[k] for k in kwargs})
    if op._schema.name in _PRODUCTS and "out" not in given and values[0].dtype in (torch.float16, torch.bfloat16):
        call = functools.partial(_summing_in_float32, call)
    try:
        result = _with_generator(_generator(device), call) if torch.Tag.nondeterministic_seeded in op.tags else call()
    except IndexError:  # a GPU finds an index out of range in the kernel, and that ends its context
        faults.is_broken = op._schema.name in _CHECKED_BY_AN_ASSERT
        faults.check()
        raise
    for host in tree_leaves([given.get(each.name) for each in op._schema.arguments if each.is_write]):
        if host is not None:  # resize_ and out= change the view, and may move the memory
            _follow(storage := originals[id(host)].untyped_storage())
            _place(originals[id(host)], storage, host)
    if isinstance(result, int | float | complex):  # item(), equal()
        _counts[0][_TO_HOST] += 1 if isinstance(result, bool) else args[0].element_size()
    return tree_map_only(Tensor, up, result)


def _copy(op: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    """Every transfer ends here: to, cpu, tolist, storage copies, saving and loading."""
    if not isinstance(source, Tensor):
        return target.fill_(source)
    is_pinned = hasattr((target if target.is_cpu else source).untyped_storage(), "_is_pinned")
    if non_blocking and is_pinned and target.is_cpu:
        faults.in_order(functools.partial(target.copy_, _host(source).clone()))
    else:
        _host(target).copy_(_host(source))
    if target.is_cpu != source.is_cpu:
        slot, on_device = (_TO_HOST, source) if target.is_cpu else (_TO_DEVICE, target)
        _counts[0][slot] += (size := target.numel() * on_device.element_size())
        _counts[0][_UNPINNED] += 0 if is_pinned else size
    return target


def _in_place(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For the CPU kernels that touch no data, such as views."""
    return op.redispatch(_AS_CPU, *args, **kwargs)


def _collective(op: Any, *args: Any) -> Any:
    """gloo does the work, on CPU views, which is no traffic. Only sends and receives return before they are done."""
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    if len(devices := {str(each.device) for each in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(devices)} (in {op})")
    at = [each.name for each in op._schema.arguments].index("process_group")
    group = dist.ProcessGroup.unbox(args[at])
    if _CPU not in group._device_types:
        group._register_backend(_CPU, group.BackendType.GLOO, group._get_backend(torch.device("sim")))
    result = op(*tree_map_only(Tensor, _host, args))
    if op._schema.name in ("c10d::send", "c10d::recv_", "c10d::recv_any_source_"):
        return result
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(tree_leaves(args[0]))  # DDP takes its gradients from here, so these must be the device's
    work = _C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _can_swap_data(op: Any, *tensors: Tensor) -> bool:
    """Whether `parameter.data = ...` is allowed. Where it is not, Module.to makes new parameters."""
    return all(each.device.type in ("cpu", "sim") and each.layout is torch.strided for each in tensors)


def _autocast(lower: bool, op: Any, *args: Any, **kwargs: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        eligible = not tensor.is_cpu and tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(torch.get_autocast_dtype("sim") if lower else torch.float32) if eligible else tensor

    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _run(kernel: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    _use()
    with _C.DisableTorchFunction():  # subclasses and the default device have had their turn
        return kernel(_operator(op) if isinstance(op, str) else op, *args, **kwargs)


@functools.cache
def _operator(name: str) -> Any:
    return operator.attrgetter(name.replace("::", ".") + ("" if "." in name else ".default"))(torch.ops)


def _register_operators() -> list[torch.library.Library]:
    names = _C._dispatch_get_registrations_for_dispatch_key
    # torch prefers a composite kernel to a fallback, so these are named, to compute just what the CPU does.
    composite = {*names("CompositeExplicitAutograd"), *names("CompositeExplicitAutogradNonFunctional")}
    kernels: dict[str, Callable[..., Any]] = dict.fromkeys(composite & set(names("CPU")), _fallback)
    kernels |= dict.fromkeys(["aten::_convolution", "aten::convolution", "aten::convolution_backward"], _fallback)
    views = "view view_as_real view_as_complex unfold as_strided _reshape_alias is_set_to set_.source_Tensor"
    for name in (*views.split(), "set_.source_Storage", "set_.source_Storage_storage_offset"):
        kernels[f"aten::{name}"] = _in_place
    kernels["aten::set_"] = lambda _, tensor: tensor.set_(UntypedStorage(0, device=tensor.device))
    kernels["aten::copy_"] = _copy
    kernels |= batchnorm.KERNELS
    kernels["aten::_to_copy"] = lambda op, x, **options: _in_place(op, x, **{**options, "non_blocking": False})
    kernels["aten::record_stream"] = lambda *_: None
    kernels["aten::_has_compatible_shallow_copy_type"] = _can_swap_data
    kernels |= {name: _collective for name in names("PrivateUse1") if name.startswith("c10d::")}
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("_", "aten", "c10d")}
    libraries["_"].fallback(functools.partial(_run, _fallback), "PrivateUse1")
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    lowered = [
        "linear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "conv1d",
        "conv2d",
        "conv3d",
        "scaled_dot_product_attention",
    ]
    raised = [
        "layer_norm",
        "group_norm",
        "softmax.int",
        "log_softmax.int",
        "cross_entropy_loss",
        "nll_loss",
        "mse_loss",
        "l1_loss",
    ]
    for name in (*lowered, *raised):
        kernel = functools.partial(_run, functools.partial(_autocast, name in lowered), f"aten::{name}")
        libraries["aten"].impl(name, kernel, "AutocastPrivateUse1")
    with warnings.catch_warnings(action="ignore"):  # that c10d's own kernels are replaced
        for name, kernel in kernels.items():
            libraries[name.partition(":")[0]].impl(name, functools.partial(_run, kernel, name), "PrivateUse1")
    return list(libraries.values())
