"""Where a job with auto=True enters torch: a module's call, the backward pass, and activation checkpoints."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from nbddp._compat import internals
from nbddp._devices import accelerator
from nbddp._rank.auto import mirroring, nests
from nbddp._rank.auto.compiling import only_inlined
from nbddp._rank.auto.splitting.splitter import Splitter
from nbddp._rank.auto.stand_ins import StandIns
from nbddp._transfer.pickling import wrappers


def install(stand_ins: StandIns, mirror: mirroring.Mirror) -> None:
    splitter = Splitter(mirror)
    stand_ins.callback(splitter.averaging.close)
    _patch_calls(stand_ins, splitter)
    _patch_gradients(stand_ins, mirror, splitter)
    _patch_checkpoints(stand_ins, splitter)


def _patch_calls(stand_ins: StandIns, splitter: Splitter) -> None:
    plain_call, split = nn.Module.__call__, torch.compiler.disable(splitter.call)

    @only_inlined
    @functools.wraps(plain_call)
    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, wrappers.Transparent) and isinstance(model, DistributedDataParallel):
            model = model.module  # an earlier cell has prepared it
        if torch.compiler.is_compiling():
            _note_compiled_function()
        elif mirroring.of_the_program() is not None and not torch.jit.is_tracing():
            return split(functools.partial(plain_call, model), model, args, kwargs)
        return plain_call(model, *args, **kwargs)

    def on_one_device(_: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        """The other GPUs are the other ranks'."""
        given = args, kwargs
        tensors = {path: leaf for path, leaf in nests.leaves(given).items() if isinstance(leaf, torch.Tensor)}
        if wrapper.device_ids:
            given = nests.replaced(given, {path: leaf.to(accelerator.current()) for path, leaf in tensors.items()})
        return wrapper.module(*given[0], **given[1])

    def with_its_fast_path(original: Any, encoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """That gives zeros for padding. A torch function mode, such as ours, would turn it off."""
        is_plain = encoder.training or torch.is_grad_enabled() or torch.compiler.is_compiling()
        with contextlib.nullcontext() if is_plain else without_modes():
            return original(encoder, *args, **kwargs)

    without_modes = internals.find(torch, "_C.DisableTorchFunction", contextlib.nullcontext)
    stand_ins.method(nn.TransformerEncoder, "forward", with_its_fast_path)
    stand_ins.set(nn.Module, "__call__", call)
    stand_ins.method(nn.DataParallel, "forward", on_one_device)


@torch.compiler.assume_constant_result
def _note_compiled_function() -> bool:
    if (mirror := mirroring.of_the_program()) is not None:
        mirror.note(
            "compiled",
            "A model that is called within a compiled function runs whole on every rank. Compile the model itself, "
            "and its calls are split.",
        )
    return True


def _patch_gradients(stand_ins: StandIns, mirror: mirroring.Mirror, splitter: Splitter) -> None:
    @contextlib.contextmanager
    def in_backward() -> Iterator[None]:
        mirror.is_in_backward = True
        try:
            with mirror.privately():
                yield
        finally:
            mirror.is_in_backward = False

    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        if mirroring.of_the_program() is None or mirror.is_in_backward:
            return original(*args, **kwargs)
        with mirror.timer.span("backward"), in_backward():
            return splitter.averaging.around_backward(lambda: original(*args, **kwargs))

    def grad(original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if mirroring.of_the_program() is None or mirror.is_in_backward:
            return original(outputs, inputs, *args, **kwargs)
        if isinstance(inputs, dict):
            return dict(zip(inputs, grad(original, outputs, inputs.values(), *args, **kwargs), strict=True))
        inputs = (inputs,) if isinstance(inputs, (torch.Tensor, torch.autograd.graph.GradientEdge)) else tuple(inputs)
        with mirror.timer.span("backward"), in_backward():
            return splitter.averaging.of_results(inputs, original(outputs, inputs, *args, **kwargs))

    stand_ins.function(torch.autograd, "backward", backward)
    stand_ins.function(torch.autograd, "grad", grad)


def _patch_checkpoints(stand_ins: StandIns, splitter: Splitter) -> None:
    def reentrant(original: Any, function: Any, *args: Any) -> Any:
        return original(splitter.carried(function), *args)

    def other(original: Any, frame: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        return original(frame, splitter.carried(function), *args, **kwargs)

    stand_ins.method(checkpoint.CheckpointFunction, "apply", reentrant)
    stand_ins.method(internals.find(checkpoint, "_CheckpointFrame"), "__init__", other)
