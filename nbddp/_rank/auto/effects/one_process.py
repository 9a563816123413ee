"""Libraries take the program for one process on one GPU, and those that would distribute it themselves are refused."""

from __future__ import annotations

import functools
import logging
import os
import sys
import tempfile
import types
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from nbddp._devices import accelerator
from nbddp._rank import imports
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.compiling import only_inlined
from nbddp._rank.auto.effects.once import Once
from nbddp._rank.auto.stand_ins import StandIns

_TELLTALES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")  # by which a script turns its own DDP on
_DISTRIBUTE = {
    "torch.nn.parallel.distributed": ("DistributedDataParallel", "__init__", "forward"),
    "torch.utils.data.distributed": ("DistributedSampler", "__init__"),
    "accelerate.accelerator": ("Accelerator", "__init__", "prepare"),
    "transformers.trainer": ("Trainer", "__init__", "train"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "__init__", "fit"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "__init__", "fit"),
    "lightning.fabric.fabric": ("Fabric", "__init__", "setup"),
    "lightning_fabric.fabric": ("Fabric", "__init__", "setup"),
}


def install(stand_ins: StandIns, mirror: mirroring.Mirror) -> None:
    stand_ins.function(dist, "is_initialized", _only_for_ours)
    stand_ins.callback(os.environ.update, {name: os.environ.pop(name) for name in _TELLTALES if name in os.environ})
    for name, refused in _DISTRIBUTE.items():
        imports.after_import(name, functools.partial(_refuse, stand_ins, *refused))
    _track_once(stand_ins, Once(mirror))
    if mirror.rank:
        _silence_trackers(stand_ins)
    if accelerator.current() != accelerator.CPU:
        _use_own_device(stand_ins)


def _only_for_ours(original: Any) -> Any:
    """Or torchmetrics would add up the ranks' equal counts, and transformers would save on rank 0 alone."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return original() and caller.startswith(("nbddp.", "torch.distributed."))


def _refuse(stand_ins: StandIns, cls: str, *rest: Any) -> None:
    *methods, module = rest

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"{cls} distributes the work by itself, and so does auto. Leave out auto=True, or --auto: {cls} then uses "
            "all ranks."
        )

    for method in methods:
        stand_ins.method(getattr(module, cls), method, refuse)


def _silence_trackers(stand_ins: StandIns) -> None:
    def patch_tensorboard(module: types.ModuleType) -> None:
        def elsewhere(original: Any, writer: Any, _: Any, *args: Any, **kwargs: Any) -> None:
            writer.nbddp_scratch = tempfile.TemporaryDirectory(prefix="nbddp-")
            original(writer, writer.nbddp_scratch.name, *args, **kwargs)

        stand_ins.method(module.FileWriter, "__init__", elsewhere)

    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        imports.after_import(name, patch_tensorboard)
    imports.after_import("wandb", lambda module: stand_ins.function(module, "init", _disabled))
    stand_ins.callback(logging.disable, logging.root.manager.disable)
    logging.disable()


def _track_once(stand_ins: StandIns, once: Once) -> None:
    """MLflow cannot be switched off on the other ranks, so rank 0 makes each call for all."""

    def for_all(original: Any, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(original, *args, **kwargs)
        return action() if mirroring.of_the_program() is None else once.run(original.__name__, None, action).value

    def patch_mlflow(module: types.ModuleType) -> None:
        for name, function in list(vars(module).items()):
            is_fluent = type(function) is types.FunctionType and function.__module__ == "mlflow.tracking.fluent"
            if (is_fluent and name != "autolog") or name in ("log_model", "register_model"):
                stand_ins.function(module, name, for_all)

    for name in ("mlflow", "mlflow.pytorch", "mlflow.transformers"):
        imports.after_import(name, patch_mlflow)


def _disabled(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "mode": "disabled"})


def _use_own_device(stand_ins: StandIns) -> None:
    own = accelerator.current()

    def load_here(original: Any, storage: Any, location: Any) -> Any:
        return original(storage, str(own) if str(location).startswith(own.type) else location)

    stand_ins.function(torch.serialization, "default_restore_location", load_here)
    stand_ins.function(torch.get_device_module(own), "set_device", lambda original, _: original(own))
    stand_ins.enter_context(_OwnDevice(own))


class _OwnDevice(TorchFunctionMode):
    """A device of any number is this rank's."""

    def __init__(self, own: torch.device) -> None:
        super().__init__()
        self._own, self._prefix = own, f"{own.type}:"
        self._movers = (torch.Tensor.to, getattr(torch.Tensor, own.type, torch.Tensor.to))

    @only_inlined
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._here(kwargs["device"])}
        elif len(args) > 1 and (function is self._movers[0] or function is self._movers[1]):
            args = (args[0], self._here(args[1]), *args[2:])
        return function(*args, **kwargs)

    def _here(self, device: Any) -> Any:
        is_numbered = type(device) is int or (isinstance(device, (str, torch.device)) and self._prefix in str(device))
        return self._own if is_numbered else device
