"""Finds the tensor that `prepare`'s `weights` has for each of a model's. Nothing is read but headers."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbddp._compat import internals
from nbddp._rank.sharded import proxies
from nbddp._storage import checkpoint_files, disk, safetensors_files, stored_tensors
from nbddp._storage.checkpoint_files import OWN_KEY
from nbddp._storage.stored_tensors import StoredTensor
from nbddp._training import ranks, transformers_names
from nbddp._transfer.pickling import wrappers

_TAKES = "weights takes a safetensors file, a folder of them, or a checkpoint or a run's folder of nbddp's"
_NEW_LAYER = " If that is a new layer, such as a head, build it outside the meta device, and it keeps its values."
_PEFTS_LEVELS = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def match(model: nn.Module, weights: Any) -> dict[int, Any]:
    """By the id of each parameter and buffer: a StoredTensor, or a tensor that is mapped from its file."""
    if not isinstance(weights, (str, os.PathLike)):
        raise TypeError(f"{_TAKES}, by its path, not a {type(weights).__name__}.")
    path = os.path.expanduser(weights)
    errors, matches = [], {}
    for name, saved in _states_in(path).items():
        try:
            matches[name] = _match(model, saved if name else _as_in_the_model(model, saved), path)
        except ValueError as error:
            errors.append(error)
    if not matches:
        raise errors[0]
    if len(matches) > 1:
        raise ValueError(f"{path} has several models that fit this one: {', '.join(matches)}. Use nbddp.restore.")
    ((found, unused),) = matches.values()
    if unused and ranks.is_main():
        warnings.warn(f"The model has no place for these tensors of {path}: {listed(unused)}.", stacklevel=4)
    return found


def listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _states_in(path: str) -> dict[str, Mapping[str, Any]]:
    """By name, which is empty for safetensors. Of a checkpoint's models, only the trained ones, if it has any."""
    try:
        names = disk.current.names(path)
    except FileNotFoundError:
        hub = " For a model of Hugging Face's hub, pass huggingface_hub.snapshot_download(name)."
        raise FileNotFoundError(f"There is nothing at {os.path.abspath(path)}. {_TAKES}.{hub}") from None
    if names is None and disk.current.read(path, 0, min(4, disk.current.stamp(path)[0])) != b"PK\x03\x04":
        return {"": safetensors_files.in_file(path)}
    if names is not None and any(name.endswith((safetensors_files.SUFFIX, safetensors_files.INDEX)) for name in names):
        return {"": safetensors_files.in_folder(path, names)}
    file = path if names is None else _checkpoint_in(path)
    with disk.current.here(file) as here:
        try:
            content = checkpoint_files.load(here, Path(file), thoroughly=ranks.local_rank() == 0, checks_pieces=False)
        except checkpoint_files.NotOurs:
            raise ValueError(f"{file} was not written by nbddp.save, and {_TAKES}.") from None
    if not (models := content[OWN_KEY].get("trained") or list(content[OWN_KEY]["models"])):
        raise ValueError(f"{file} has no model in it.")
    return {name: content[name] for name in models}


def _checkpoint_in(folder: str) -> str:
    for inner in ("result/states.pt", "checkpoints/last.pt", "last.pt"):
        try:
            disk.current.stamp(path := os.path.join(folder, inner))
        except (FileNotFoundError, NotADirectoryError):
            continue
        return path
    raise FileNotFoundError(f"{folder} has no safetensors file and no checkpoint. {_TAKES}.")


def _as_in_the_model(model: nn.Module, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    base = model.get_base_model() if hasattr(type(model), "active_peft_config") else model  # type: ignore[operator]
    own = [name for name, _ in (*base.named_parameters(remove_duplicate=False), *_saved_buffers(base))]
    return transformers_names.as_in_the_model(base, [_PEFTS_LEVELS.sub("", name) for name in own], saved)


def left_out_of_files(model: nn.Module) -> set[int]:
    """The ids of the parameters that transformers computes and does not save, such as sinusoidal positions."""
    return {
        id(tensor)
        for part in model.modules()
        if (names := internals.find(part, "_keys_to_ignore_on_save"))
        for name, tensor in part.named_parameters()
        if name in names
    }


def _match(model: nn.Module, saved: Mapping[str, Any], path: str) -> tuple[dict[int, Any], list[str]]:
    """Also gives the keys that were not used."""
    keys: dict[int, tuple[torch.Tensor, list[str]]] = {}  # a tied weight has several, of which the file needs one
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *_saved_buffers(model)):
        keys.setdefault(id(tensor), (tensor, []))[1].append(wrappers.saved_key(model, name))
    # Beside a base on the meta device, a new layer with values of its own needs none from the file.
    remote = {id(shard.tensor) for shard in proxies.live() if shard.is_remote}
    without_values = {
        id(each) for each in (*model.parameters(), *model.buffers()) if each.is_meta or id(each) in remote
    }
    found, used, missing, wrong = {}, set(), [], []
    optional = left_out_of_files(model).union(id(each) for _, _, each in adapter_parameters(model))
    for key, (tensor, own_names) in keys.items():
        names = [each for name in own_names for each in _spellings(model, name) if each in saved]
        used.update(names)
        if names and saved[names[0]].shape != tensor.shape:
            wrong.append(f"{own_names[0]} is {list(saved[names[0]].shape)} there and {list(tensor.shape)} in the model")
        elif names:
            _check_tie(model, own_names, saved, path)
            found[key] = saved[names[0]]
        elif key not in optional and (key in without_values or not without_values):
            missing.append(own_names[0])
    unused = [name for name in saved if name not in used and not _is_expected(model, name)]
    if missing or wrong or not found:
        lacks = [f"it lacks {listed(missing)}"] if missing else []
        instead = [f"it has {listed(unused)}, which the model has not"] if unused and (missing or not found) else []
        why = "; ".join([*lacks, *([listed(wrong)] if wrong else []), *instead])
        advice = _NEW_LAYER if without_values and len(found) > len(missing) > 0 else ""
        raise ValueError(f"{path} does not fit this model: {why or 'it is empty'}. Nothing was loaded.{advice}")
    return found, unused


def _check_tie(model: nn.Module, names: list[str], saved: Mapping[str, Any], path: str) -> None:
    """A config can tie what its file does not, as Flan-T5's does in transformers 5."""
    keys = {name: next((each for each in _spellings(model, name) if each in saved), None) for name in names}
    (first, values), *others = ((name, saved[key]) for name, key in keys.items() if key is not None)
    for other, its_values in others:
        if not _are_equal(values, its_values):
            raise ValueError(
                f"{path} has other values for {other} than for {first}, but in this model they are one tensor. Nothing "
                f"was loaded. Untie them first, as by `model.{other} = nn.Parameter(model.{other}.clone())`."
            )


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    if all(type(each) is StoredTensor and len(each.pieces) == 1 for each in (first, second)):
        pairs: Iterable[Any] = zip(first.blocks(), second.blocks(), strict=True)
    else:
        pairs = [[each.read() if stored_tensors.is_unread(each) else each for each in (first, second)]]
    return all(torch.allclose(a, b.to(a.dtype), rtol=0, atol=0, equal_nan=True) for a, b in pairs)


def _saved_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        unsaved = internals.find(module, "_non_persistent_buffers_set", ())
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in unsaved:
                yield f"{path}.{name}" if path else name, buffer


def adapter_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Those of PEFT's adapters, each with its layer and the adapter's name. A base model's file has none."""
    for layer in model.modules():
        for holder in getattr(type(layer), "adapter_layer_names", ()):
            for name, parameter in getattr(layer, holder, nn.Module()).named_parameters():
                yield layer, name.partition(".")[0], parameter


def _spellings(model: nn.Module, name: str) -> list[str]:
    """PEFT adds levels to the base model's keys, and transformers saves a base model without its prefix."""
    plain = _PEFTS_LEVELS.sub("", name.removeprefix("base_model.model.")) if hasattr(model, "peft_config") else name
    if not isinstance(prefix := getattr(model, "base_model_prefix", None), str) or not prefix:
        return [name, plain]
    return [name, plain, plain.removeprefix(f"{prefix}."), f"{prefix}.{plain}"]


def _is_expected(model: nn.Module, name: str) -> bool:
    """Older files hold buffers that the model now computes."""
    ignored = (
        each for part in model.modules() for each in internals.find(part, "_keys_to_ignore_on_load_unexpected") or ()
    )
    if any(re.search(pattern, name) for pattern in ignored):
        return True
    return name.endswith((".attn.bias", ".masked_bias", "rotary_emb.inv_freq", ".position_ids"))
