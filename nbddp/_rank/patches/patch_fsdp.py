"""Patches to `fully_shard`, in ranks only, each with its reason."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from nbddp._compat import dtensors, internals
from nbddp._rank import context, imports
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop.timing import StepTimer
from nbddp._rank.patches.patching import after, before
from nbddp._rank.sharded import fsdp_internals, proxies, sharder
from nbddp._storage import stored_tensors
from nbddp._transfer.pickling import wrappers

_PACKAGE = "torch.distributed.fsdp._fully_shard"


def install(timer: StepTimer) -> None:
    def patch(_: object) -> None:
        group = internals.find(sys.modules.get(f"{_PACKAGE}._fsdp_param_group"), "FSDPParamGroup")
        state = internals.find(sys.modules.get(f"{_PACKAGE}._fsdp_state"), "FSDPState")
        after(state, "init", _note_modules)
        after(group, "__init__", _note_parameters)
        _allow_a_second_call()
        if context.current is not None and context.current.device.type != "cpu" and context.current.world_size > 1:
            _time(group, "wait_for_unshard", timer)
            _time(state, "_root_post_backward_final_callback", timer)

    def patch_saving(cls: str, module: Any) -> None:
        before(getattr(module, cls, None), "save_pretrained", _refuse_save_pretrained)

    imports.after_import("torch.distributed.fsdp", patch)
    for name, cls in (("transformers.modeling_utils", "PreTrainedModel"), ("peft.peft_model", "PeftModel")):
        imports.after_import(name, functools.partial(patch_saving, cls))


def has_prepared_any() -> bool:
    """Code that calls `fully_shard` itself expects torch as it is. After `prepare`, the loop may be one GPU's."""
    return any(wrappers.local_of(each).sharding is not None for each in sharder.models)


def refuse_saving_one_shard(obj: Any, path: str) -> None:
    """`torch.save` of a sharded state writes this rank's part, which is of use only in a file for each rank."""
    if not has_prepared_any():
        return
    if any(map(dtensors.is_sharded, stored_tensors.leaves(obj, torch.Tensor).values())):
        paths = roll_call.of_all(("torch.save",), path)
        if paths is None or len(set(paths)) < len(paths):
            raise RuntimeError(
                f"This state is sharded, so {os.path.basename(path)} would hold only one rank's part of it. On all "
                "ranks, call nbddp.save_weights(model, folder) for the weights, or nbddp.save for a checkpoint."
            )


def _refuse_save_pretrained(model: Any, *_: Any, state_dict: Any = None, **__: Any) -> None:
    """It would fail halfway, with an error about a pointer or a view."""
    if has_prepared_any() and state_dict is None and any(map(dtensors.is_sharded, model.parameters())):
        raise RuntimeError(
            "This model is sharded, which save_pretrained cannot write. On all ranks, call "
            "nbddp.save_weights(model, folder), and from_pretrained loads that."
        )


def _is_the_jobs_own() -> bool:
    """A call that is neither `prepare`'s, nor that of a script between two launches."""
    return context.current is not None and not sharder.is_sharding


def _note_modules(_: Any, __: None, modules: Any, *___: Any, **____: Any) -> None:
    """Nothing lists the sharded models, and each must be parked after the job."""
    if _is_the_jobs_own():
        sharder.models.update(modules)
        for module in modules:
            wrappers.local_of(module).hooks_when_whole = fsdp_internals.hook_keys(module)


def _note_parameters(group: Any, _: None, originals: Any, modules: Any, *__: Any, **___: Any) -> None:
    """FSDP forgets which parameter each shard has replaced, and the notebook's own is to get the trained values."""
    if not _is_the_jobs_own():
        return
    places = {id(each): at for module in modules for each, at in sharder.places_of_parameters(module)}
    with torch.no_grad():
        for original, made in zip(originals, group.fsdp_params, strict=True):
            proxies.adopt(made.sharded_param, original, places[id(made.sharded_param)], is_a_copy=True)
            proxies.free_the_device(original)


def _allow_a_second_call() -> None:
    """The notebook has the model unsharded, so a cell that shards it is run again. torch would raise."""
    fully_shard = sys.modules["torch.distributed.fsdp"].fully_shard

    @functools.wraps(fully_shard)
    def unless_done(module: Any, *args: Any, **options: Any) -> Any:
        modules = module if isinstance(module, list) else [module]
        if not _is_the_jobs_own() or not all(isinstance(each, torch.nn.Module) for each in modules):
            return fully_shard(module, *args, **options)
        records = list(map(wrappers.local_of, modules))
        if all(map(fsdp_internals.is_unit, modules)) and all(each.fsdp_options == options for each in records):
            return module
        result = fully_shard(module, *args, **options)
        for record in records:
            record.fsdp_options = options
        return result

    for name in ("torch.distributed.fsdp", _PACKAGE, f"{_PACKAGE}._fully_shard", "torch.distributed._composable.fsdp"):
        if getattr(sys.modules.get(name), "fully_shard", None) is fully_shard:
            vars(sys.modules[name])["fully_shard"] = unless_done


def _time(cls: Any, name: str, timer: StepTimer) -> None:
    """On a device FSDP's collectives are in streams of their own. In these methods the job's stream waits for them."""
    method: Callable[..., Any] | None = internals.find(cls, name)
    if method is None:
        return

    @functools.wraps(method)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if (sample := timer.sample) is None or not sample.begin_wait_for_shards():
            return method(*args, **kwargs)
        try:
            return method(*args, **kwargs)
        finally:
            sample.end_wait("ranks")

    setattr(cls, name, torch.compiler.disable(timed))
