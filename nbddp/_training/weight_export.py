"""`save_weights`."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbddp._compat import dtensors, internals
from nbddp._devices import copies
from nbddp._rank import context
from nbddp._rank.sharded import fsdp_internals, proxies
from nbddp._storage import disk, safetensors_files, stored_tensors
from nbddp._storage.shard_folders import Place
from nbddp._training import checkpoints, ranks, store_barrier, weight_files
from nbddp._transfer.memory.segment import view_of
from nbddp._transfer.pickling import wrappers

_OF_A_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors")

Files = dict[str, dict[str, Any]]  # the tensors of each, by key


@context.waiting("nbddp.save_weights")
def save_weights(model: nn.Module, folder: str | os.PathLike[str], *, max_file_size: int = 5 * 10**9) -> Path:
    """Write a model's weights as safetensors, a tensor at a time, and return the folder. Call it on all ranks.

        nbddp.save_weights(net, "tuned")    # AutoModel.from_pretrained("tuned") loads it, and so does `prepare`

    The model may be sharded or not. A transformers model gets its config too. Of a PEFT model the adapters are saved,
    with their config, as PEFT does. The folder is on the notebook's disk, also when the ranks are on a cluster. Weights
    that it has already are replaced once the new ones are complete, and its other files stay.

    max_file_size: the most bytes in one file, unless a single tensor has more. An index says which has what.
    """
    if not isinstance(bare := wrappers.unwrap(model), nn.Module) or not isinstance(folder, (str, os.PathLike)):
        raise TypeError('save_weights takes a model and a folder, as in nbddp.save_weights(net, "tuned").')
    if isinstance(max_file_size, bool) or not isinstance(max_file_size, int) or max_file_size < 1:
        raise ValueError(f"max_file_size must be a number of bytes, not {max_file_size!r}.")
    store_barrier.begin("save_weights")
    state, is_peft = _state_of(bare), hasattr(type(bare), "active_peft_config")
    files = _adapter_files(bare, state) if is_peft else _split(_without_ties(bare, state), max_file_size)
    headers = {name: _header(tensors) for name, tensors in files.items()}
    place = checkpoints.new_place("export", os.path.expanduser(folder))
    try:
        failure = None
        for name, data in _contents(
            files, headers
        ):  # all ranks go through with it, since each step may be a collective
            try:
                if failure is None and data is not None:
                    disk.current.append(_staged(place, name), data)
            except OSError as error:
                failure = error
        checkpoints.on_rank_zero(lambda: _finish(bare, files, place, failure, is_peft=is_peft))
    finally:
        with contextlib.suppress(OSError):
            if ranks.is_main():
                disk.current.remove(place.path)
    return Path(place.root)


def _state_of(model: nn.Module) -> dict[str, Any]:
    fsdp_internals.reshard(model)
    state = wrappers.bare_state_dict(model, keep_vars=True)
    values = {key: proxies.values_of(each) for key, each in state.items() if isinstance(each, torch.Tensor)}
    if empty := [key for key, each in values.items() if each is None]:
        raise ValueError(
            f"These are on the meta device, and have no values here: {weight_files.listed(empty)}. If the %%ddp ranks "
            "have them, call save_weights in a %%ddp cell."
        )
    return values


def _without_ties(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """transformers ties these again as it loads, and its files leave them out."""
    patterns = internals.find(model, "_tied_weights_keys") or ()
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", True):
        return state
    tied = {key for key in state if any(re.search(pattern, key) for pattern in patterns)}
    kept = {id(each) for key, each in state.items() if key not in tied}
    return {key: each for key, each in state.items() if key not in tied or id(each) not in kept}


def _nbytes(tensor: Any) -> int:
    return int(tensor.shape.numel() * tensor.dtype.itemsize)


def _split(state: dict[str, Any], most: int) -> Files:
    groups: list[dict[str, Any]] = [{}]
    size = 0
    for key, tensor in state.items():
        if groups[-1] and size + _nbytes(tensor) > most:
            groups.append({})
            size = 0
        groups[-1][key], size = tensor, size + _nbytes(tensor)
    return {f"model-{at:05}-of-{len(groups):05}.safetensors": _aligned(each) for at, each in enumerate(groups, 1)}


def _aligned(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With the widest dtypes first, each tensor begins at a multiple of its own width."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def _adapter_folders(model: Any) -> dict[str, str]:
    return {name: "" if name == "default" else f"{name}/" for name in model.peft_config}


def _adapter_files(model: Any, state: dict[str, Any]) -> Files:
    from peft import get_peft_model_state_dict

    embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding))
    has_trained_embeddings = any(each.weight.requires_grad for each in embeddings)
    # PEFT chooses and renames among tensors, so it gets blanks in place of what is sharded or on disk.
    blanks = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in state.items()}
    keys = {id(blank): key for key, blank in blanks.items()}
    files = {}
    for name, folder in _adapter_folders(model).items():
        if model.peft_config[name].is_prompt_learning and fsdp_internals.is_unit(model):
            model.unshard()  # PEFT computes the prompt, from parameters that are in no block
        chosen = get_peft_model_state_dict(model, blanks, name, save_embedding_layers=has_trained_embeddings)
        fsdp_internals.reshard(model)
        tensors = {key: state[keys[id(each)]] if id(each) in keys else each for key, each in chosen.items()}
        if derived := [key for key, each in tensors.items() if getattr(each, "is_meta", False)]:
            raise TypeError(f"save_weights cannot export this kind of adapter ({derived[0]}). Use its save_pretrained.")
        files[f"{folder}adapter_model.safetensors"] = _aligned(tensors)
    return files


def _header(tensors: Mapping[str, Any]) -> bytes:
    return safetensors_files.header({key: (each.shape, each.dtype) for key, each in tensors.items()})


def _contents(files: Files, headers: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | memoryview | None]]:
    """Each file's bytes, piece by piece, on rank 0. The other ranks help to gather them, and get None."""
    for name, tensors in files.items():
        yield name, headers[name] if ranks.is_main() else None
        for tensor in tensors.values():
            whole = dtensors.whole(tensor)
            if ranks.is_main() and _nbytes(whole):
                whole = whole.read() if stored_tensors.is_unread(whole) else copies.to_cpu(whole)
                whole = whole.resolve_conj().resolve_neg().contiguous()
                yield name, view_of(whole.data_ptr(), whole.nbytes)


def _staged(place: Place, name: str) -> str:
    return os.path.join(place.path, name.replace("/", "%"))


def _finish(model: Any, files: Files, place: Place, failure: OSError | None, *, is_peft: bool) -> None:
    if failure is not None:
        raise failure
    texts = _adapter_configs(model) if is_peft else {**_configs(model), safetensors_files.INDEX: _index(files)}
    for name, text in texts.items():
        disk.current.append(_staged(place, name), text)
    for name in (*files, *texts):
        disk.current.sync(_staged(place, name))
    folder = os.path.join(place.path, os.pardir)  # by way of the hidden one, which only the notebook's disk has
    earlier = [] if is_peft else filter(_OF_A_MODEL.fullmatch, disk.current.names(folder) or ())
    for name in (*files, *texts):
        disk.current.move(_staged(place, name), os.path.join(folder, name))
    for name in set(earlier).difference(files):
        disk.current.remove(os.path.join(folder, name))


def _index(files: Files) -> bytes:
    size = sum(_nbytes(each) for tensors in files.values() for each in tensors.values())
    weight_map = {key: name for name, tensors in files.items() for key in tensors}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2).encode()


def _saved(config: Any, folder: str = "", **options: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, **options)
        return {f"{folder}{path.name}": path.read_bytes() for path in Path(scratch).iterdir() if path.is_file()}


def _configs(model: Any) -> dict[str, bytes]:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [fsdp_internals.own_class(model).__name__]
    if dtypes := [each.dtype for each in model.parameters() if each.is_floating_point()]:
        setattr(config, "dtype" if "dtype" in vars(config) else "torch_dtype", dtypes[0])
    texts = _saved(config)
    if hasattr(generation := getattr(model, "generation_config", None), "to_json_string"):
        texts["generation_config.json"] = generation.to_json_string().encode()  # type: ignore[union-attr]
    return texts


def _adapter_configs(model: Any) -> dict[str, bytes]:
    texts, base = {}, model.get_base_model()
    cls = fsdp_internals.own_class(base)
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    for name, folder in _adapter_folders(model).items():
        config = copy.deepcopy(model.peft_config[name])
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        texts.update(_saved(config, folder, auto_mapping_dict=mapping if config.task_type is None else None))
    return texts
