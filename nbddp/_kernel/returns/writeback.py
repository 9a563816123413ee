"""Brings a rank's changes into the notebook's own objects, each on the device that it had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._devices import accelerator
from nbddp._kernel.options import Options
from nbddp._kernel.returns import gpu_placement
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.buffers import CPU, Memory
from nbddp._transfer.pickling import optimizers, wrappers
from nbddp._transfer.table import kinds
from nbddp._transfer.table.delta import Delivery
from nbddp._transfer.table.entries import held_by
from nbddp._transfer.table.object_table import ObjectTable


def apply(delivery: Delivery, stateful: Sequence[Any], ranks: Options, peak: int) -> list[str]:
    """Whole or not at all. A tensor that is new to a model or an optimizer joins its owner's device, if there is room.

    `peak` is the device memory that a rank needed. Gives the lines that say what found no room.
    """
    loader, ranks_on_gpus = delivery.loader, ranks.gpus is not None
    homes = _gpu_homes(delivery.table, stateful)
    if homes:
        loader.itemize()
    notes = gpu_placement.make_for_weights(delivery, homes)
    homes = _gpu_homes(delivery.table, stateful) if notes else homes
    models = [obj for obj in wrappers.not_submodules(stateful) if ranks_on_gpus and isinstance(obj, nn.Module)]
    on_cpu = [model for model in models if not any(each.belongs_on_gpu for each in _memories(model))]
    gradients = loader.held_back = []

    def place() -> None:
        own = [owner for owner, _ in homes if isinstance(owner, torch.optim.Optimizer)]
        state = [each for optimizer in own for each in optimizers.misplaced(optimizer)]
        crowded = gpu_placement.crowded([*state, *((grad, tensor.device) for tensor, grad in gradients)], ranks, peak)
        staying = {id(tensor) for tensor, device in state if device in crowded}
        for owner, home in homes:
            scratch = ObjectTable(in_kernel=True, watch=False)
            scratch.uses_blocks = False
            scratch.survey([owner])
            for entry in held_by(scratch.entries_of([owner])):
                arrival = loader.arrivals.get(id(entry.obj))
                if arrival is not None and (arrival.was_on_gpu or not ranks_on_gpus) and id(entry.obj) not in staying:
                    loader.move(entry.obj, home)
            scratch.clear()
        for tensor, grad in gradients:
            if tensor.device not in crowded:
                loader.move(grad, tensor.device)
                tensor.grad = grad.to(tensor.device)
        waiting = [each for each in own if any(device in crowded for _, device in optimizers.misplaced(each))]
        for optimizer in own:
            if optimizer not in waiting:
                optimizers.follow_parameters(optimizer)
        dropped = [tensor for tensor, _ in gradients if tensor.device in crowded]
        notes.extend(gpu_placement.leave_on_the_cpu(waiting, dropped, crowded))

    delivery.apply(then=place)
    # `Module.to` makes buffers anew. Were those alone to go back to a GPU, the next job would get a split model.
    for memory in (each for model in on_cpu for each in _memories(model)):
        if memory.belongs_on_gpu:
            memory.note_from_gpu(False)
    return notes


def _memories(model: nn.Module) -> list[Memory]:
    gradients = (each.grad for each in model.parameters() if not nn.parameter.is_lazy(each) and each.grad is not None)
    dense = filter(tensors.is_dense, (*model.parameters(), *model.buffers(), *gradients))
    storages = (each.untyped_storage() for each in dense if not nn.parameter.is_lazy(each) and not each.is_meta)
    return [Memory.of(storage) for storage in storages if storage.nbytes()]


def _gpu_homes(table: ObjectTable, stateful: Sequence[Any]) -> list[tuple[Any, torch.device]]:
    if not accelerator.is_in_use():
        return []
    homes = []
    for obj in wrappers.not_submodules(stateful):
        devices = (entry.obj.device for entry in held_by(table.entries_of([obj])) if entry.kind is kinds.BYTES)
        if (home := next((device for device in devices if device != CPU), None)) is not None:
            homes.append((obj, home))
    return homes


def refuse_spread(models: Mapping[str, nn.Module]) -> None:
    for name, model in models.items():
        gpus = {
            str(tensor.device)
            for tensor in (*model.parameters(), *model.buffers())
            if accelerator.is_device(tensor.device)
        }
        if len(gpus) > 1:
            raise ValueError(
                f"{name} is spread over {', '.join(sorted(gpus))}, but each rank holds a whole model on one "
                f"GPU. Move it to one device first, as with {name}.cpu()."
            )


class Outline(NamedTuple):
    """As much of a model as it takes to say how it changed."""

    layers: dict[str, type]
    tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...] | None]]

    @classmethod
    def of(cls, model: nn.Module) -> Outline:
        parameters = {
            name: (tensor.dtype, None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape))
            for name, tensor in model.named_parameters()
        }
        return cls({name: type(module) for name, module in model.named_modules()}, parameters)

    def changes(self, new: Outline) -> str | None:
        both = [(old, new.tensors[name]) for name, old in self.tensors.items() if name in new.tensors]
        dtypes = {f"{old[0]} to {now[0]}".replace("torch.", "") for old, now in both if old[0] != now[0]}
        counts = {
            "layer{} added": len(new.layers.keys() - self.layers.keys()),
            "layer{} removed": len(self.layers.keys() - new.layers.keys()),
            "layer{} replaced": sum(new.layers.get(name, cls) is not cls for name, cls in self.layers.items()),
            "parameter{} resized": sum(old[1] not in (None, now[1]) for old, now in both),
        }
        if not any(counts.values()):
            counts["parameter{} added or removed"] = len(new.tensors.keys() ^ self.tensors.keys())
        found = [f"{count} {what.format('s' if count > 1 else '')}" for what, count in counts.items() if count]
        found += [f"dtype changed from {change}" for change in sorted(dtypes)]
        return ", ".join(found) or None
