"""Gives a model its values in `prepare`: from `weights`, from an earlier run's files, or by computing them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbddp._compat import dtensors, internals
from nbddp._devices import checksum, copies, object_collectives
from nbddp._rank.distributed import tensor_collectives
from nbddp._rank.sharded import fsdp_internals, optimizer_shards, proxies, sharder
from nbddp._storage.shard_folders import LEAST_FROZEN
from nbddp._training import weight_files
from nbddp._transfer.memory import pages

Values = dict[int, Any]  # by the id of a tensor of the model's: what `proxies.fill` takes


def find_values(model: nn.Module, weights: Any) -> Values:
    """For the tensors that `weights` has, and all on the meta device. Changes nothing, and raises if one has none."""
    fsdp_internals.reshard(model)
    values = {} if weights is None else weight_files.match(model, weights)

    def lacks(tensor: torch.Tensor) -> bool:
        return id(tensor) not in values and proxies.values_of(tensor) is None

    if any(lacks(each) for _, _, each in weight_files.adapter_parameters(model)):
        values = {**_new_adapters(model), **values}
    left_out = weight_files.left_out_of_files(model)
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False)
        if wanted := {name: each for name, each in own if id(each) in left_out and lacks(each)}:
            values.update({id(wanted[name]): each for name, each in _computed(model, path, wanted).items()})
    if empty := [name for name, each in model.named_parameters() if lacks(each)]:
        advice = (
            "Build that part outside the meta device" if values else 'Pass their file: prepare(model, weights="...")'
        )
        raise ValueError(f"These are on the meta device, and have no values: {weight_files.listed(empty)}. {advice}.")
    unknown = []
    for path, module in model.named_modules():
        if wanted := {name: each for name, each in _other_tensors(module).items() if lacks(each)}:
            made = _computed(model, path, wanted)
            values.update({id(wanted[name]): each for name, each in made.items()})
            unknown += [f"{path}.{name}".lstrip(".") for name in wanted if name not in made]
    if unknown:
        raise ValueError(
            f"These are on the meta device, and no file holds them: {weight_files.listed(unknown)}. Nothing was "
            'loaded. Make them with device="cpu" as the model is built, or compute them in their module\'s '
            "reset_parameters()."
        )
    return values


def _other_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and its plain attributes, but not what it derives from a parameter at each pass."""
    plain = {name: each for name, each in vars(module).items() if type(each) is torch.Tensor and each.grad_fn is None}
    return {**plain, **dict(module.named_buffers(recurse=False, remove_duplicate=False))}


def _table_of(module: nn.Module, name: str) -> dict[str, Any]:
    return next((table for each in ("_parameters", "_buffers") if name in (table := vars(module)[each])), vars(module))


@contextlib.contextmanager
def _rehearsing(module: nn.Module, real: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """For the block only, the module has these tensors in place of some, and meta ones for all others."""
    with contextlib.ExitStack() as undo, torch.no_grad():
        for part in module.modules():
            for name, tensor in {**_other_tensors(part), **dict(part.named_parameters(recurse=False))}.items():
                undo.callback(_table_of(part, name).__setitem__, name, tensor)
                blank = real.get(id(tensor), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                _table_of(part, name)[name] = nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank
        yield


def _computed(model: nn.Module, path: str, wanted: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """By the model's own code. A value counts only if two tries, over different rubbish, give the same."""
    module, found = model.get_submodule(path), dict[str, torch.Tensor]()
    for initialise in _initialisers(model, path):
        tries = []
        for rubbish in (0, 1):
            blanks = {
                id(each): torch.full(each.shape, rubbish, dtype=each.dtype, device="cpu") for each in wanted.values()
            }
            with contextlib.suppress(Exception), _rehearsing(module, blanks), torch.device("cpu"):
                made = initialise()
                tries.append({name: getattr(made if isinstance(made, nn.Module) else module, name) for name in wanted})
        for name, tensor in wanted.items() if len(tries) == 2 else ():
            first, second = (each[name] for each in tries)
            if not first.is_meta and first.shape == tensor.shape and torch.equal(first, second):
                found.setdefault(name, first)
        if len(found) == len(wanted):
            break
    return found


def _initialisers(model: nn.Module, path: str) -> Iterator[Callable[[], Any]]:
    """Each fills the module's tensors, or gives another module that has them."""
    module, steps = model.get_submodule(path), path.split(".") if path else []
    for depth in range(len(steps), -1, -1):  # transformers' innermost model knows its own layers
        if (init := internals.find(model.get_submodule(".".join(steps[:depth])), "_init_weights")) is not None:
            yield lambda init=init: init(module) and None  # type: ignore[misc]
    if hasattr(module, "reset_parameters"):
        yield lambda: module.reset_parameters() and None  # type: ignore[operator]
    if hasattr(module, "config") and not any(True for _ in module.parameters()):  # rotary tables before transformers 5
        yield lambda: type(module)(config=module.config)


def _new_adapters(model: nn.Module) -> Values:
    """LoRA's first values, as PEFT would have made them outside the meta device."""
    by_layer: dict[tuple[nn.Module, str], list[nn.Parameter]] = {}
    for layer, adapter, parameter in weight_files.adapter_parameters(model):
        by_layer.setdefault((layer, adapter), []).append(parameter)
    values = {}
    for (layer, adapter), parameters in by_layer.items():
        config = getattr(model, "peft_config", {}).get(adapter)
        method = getattr(config, "init_lora_weights", None)
        if method in (True, "gaussian") and not config.use_dora and all(each.is_meta for each in parameters):  # type: ignore[union-attr]
            made = {id(each): torch.full(each.shape, torch.nan, dtype=each.dtype, device="cpu") for each in parameters}
            with _rehearsing(layer, made):
                layer.reset_lora_parameters(adapter, method)  # type: ignore[operator]
            values.update({key: each for key, each in made.items() if not each.isnan().any()})
    return values


def is_large_and_on_the_cpu(model: nn.Module) -> bool:
    """Then `take_rank_zeros` does better than DDP. All ranks must agree, so it goes by the model's form."""
    is_plain = all(
        type(each) is nn.Parameter and each.is_cpu and each.layout is torch.strided for each in model.parameters()
    )
    has_own_rules = internals.find(model, "_ddp_params_and_buffers_to_ignore") is not None
    return is_plain and not has_own_rules and sum(each.nbytes for each in model.parameters()) >= LEAST_FROZEN


def take_rank_zeros(model: nn.Module, values: Values) -> None:
    """A collective. As with DDP, a model that each rank has built or changed for itself gets rank 0's values."""
    new_adapters = (values.get(id(each)) for _, _, each in weight_files.adapter_parameters(model))
    given: tuple[Any, ...] = (
        *new_adapters,
        *(each for each in (*model.parameters(), *model.buffers()) if id(each) not in values),
    )
    own: list[Any] = [
        each for each in given if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta and each.numel()
    ]
    own = [each for each in own if each.layout is torch.strided]
    origins = pages.origins(
        (each.data_ptr() if each.is_cpu and each.is_contiguous() else 0, each.nbytes) for each in own
    )
    shapes, everyones = zip(*object_collectives.gather(([each.shape for each in own], origins)), strict=True)
    if odd := [rank for rank, each in enumerate(shapes) if each != shapes[0]]:
        raise RuntimeError(f"Rank {odd[0]}'s model has other tensors or shapes than rank 0's. Build it alike on all.")
    # What all ranks have as it came, from one place in one segment, need not be read.
    own = [tensor for tensor, *found in zip(own, *everyones, strict=True) if None in found or len(set(found)) > 1]
    checksums = object_collectives.gather([checksum.of(copies.flat_bytes(each.detach().contiguous())) for each in own])
    tensor_collectives.broadcast_values(
        each for each, *found in zip(own, *checksums, strict=True) if len(set(found)) > 1
    )


def load_buffers(model: nn.Module, values: Values, device: torch.device) -> None:
    made: dict[int, torch.Tensor] = {}
    for module in model.modules():
        for name, old in _other_tensors(module).items():
            if id(old) in values or old.is_meta:
                if id(old) not in made:
                    made[id(old)] = _loaded(old, values, device)
                _table_of(module, name)[name] = made[id(old)]
            elif name not in vars(module) and old.device != device and not dtensors.is_sharded(old):
                old.data = old.data.to(device)


def load_parameters(model: nn.Module, values: Values, device: torch.device) -> None:
    """In place, except that one on the meta device is replaced."""
    new: dict[int, nn.Parameter] = {}
    for old, places in sharder.places_of_parameters(model):
        if id(old) in values or old.is_meta:
            made = _loaded(old, values, device)
            if made is not old:
                sharder.put(new.setdefault(id(old), nn.Parameter(made, old.requires_grad)), places)
    if new:
        optimizer_shards.follow(optimizer_shards.all_live(), lambda each: new.get(id(each)))


def _loaded(old: torch.Tensor, values: Values, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        new = torch.empty(old.shape, dtype=old.dtype, device=device) if old.is_meta else old
        proxies.fill(new, values[id(old)] if id(old) in values else proxies.values_of(old))
    return new
