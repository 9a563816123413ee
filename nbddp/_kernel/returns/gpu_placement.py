"""What of a job's results has room on the GPU where the notebook keeps its model. The next job's rank needs it too."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nbddp._devices import accelerator
from nbddp._devices.accelerator import CPU
from nbddp._kernel.options import Options
from nbddp._transfer.memory import tensors
from nbddp._transfer.pickling import optimizers
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds
from nbddp._transfer.table.delta import Delivery
from nbddp._transfer.table.entries import held_by

_MARGIN = 1.1  # on a rank's peak, for its context and for fragments
_waiting: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # their state is on the CPU until they step here
_hook: list[RemovableHandle] = []
_told_of: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _free(device: torch.device) -> int:
    """For this process, which may reuse what its allocator keeps."""
    return accelerator.free_and_total(device)[0] + accelerator.reserved(device) - accelerator.allocated(device)


def _by_device(moves: Iterable[tuple[int, torch.device]]) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for size, device in moves:
        sizes[device] += size if device != CPU else 0
    return +sizes


def crowded(moves: Iterable[tuple[torch.Tensor, torch.device]], ranks: Options, peak: int) -> set[torch.device]:
    """The devices on which these tensors would not fit, or would leave too little for ranks like the last ones."""
    found = set()
    for device, size in _by_device(
        (tensor.nbytes if tensors.is_dense(tensor) else 0, to) for tensor, to in moves
    ).items():
        needed = peak * (ranks.gpus or ()).count(device.index) if ranks.cluster._is_this_machine else 0
        # The ranks may or may not be holding their share at this moment.
        for_both = min(_free(device) + needed, accelerator.free_and_total(device)[1] - accelerator.allocated(device))
        if size > _free(device) or size + _MARGIN * needed > for_both:
            found.add(device)
    return found


def leave_on_the_cpu(
    waiting: Sequence[torch.optim.Optimizer],
    without_gradients: Sequence[torch.Tensor],
    devices: Collection[torch.device],
) -> list[str]:
    """Have these optimizers fetch their state when they step in the notebook. Gives a line, the first time."""
    _waiting.update(waiting)
    if waiting and not _hook:
        _hook.append(register_optimizer_step_pre_hook(torch.compiler.disable(_fetch_state)))
    subjects = [*waiting, *without_gradients[:1]]
    if all(id(each) in _told_of for each in subjects):
        return []
    _told_of.update({id(each): each for each in subjects})
    effects = [f"the state of {_names(waiting)} stays on the CPU until it steps in the notebook"] if waiting else []
    effects += ["the last gradients were not brought back"] if without_gradients else []
    return [
        f"To leave room for the ranks on {', '.join(sorted(map(str, devices)))}, {', and '.join(effects)}. "
        "With the notebook's model on the CPU, the ranks have the whole GPU."
    ]


def _fetch_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer in _waiting:
        optimizers.follow_parameters(optimizer)
        _waiting.discard(optimizer)


def _names(objects: Iterable[Any]) -> str:
    names = {id(value): name for name, value in reversed(code.namespace().copy().items()) if name[0] != "_"}
    return ", ".join(names.get(id(each), type(each).__name__) for each in objects)


def make_for_weights(delivery: Delivery, homes: Sequence[tuple[Any, torch.device]]) -> list[str]:
    """Where new weights would not fit beside the old, move their owners to the CPU, and give a line."""
    updated = {entry for entry, _ in delivery.updates}
    held = {id(owner): held_by(delivery.table.entries_of([owner])) for owner, _ in homes}
    changed = [(owner, home) for owner, home in homes if not updated.isdisjoint(held[id(owner)])]
    if not changed:
        return []
    new = delivery.loader.new_memory
    moves = {
        state[1]: entry.obj.device for entry, state in delivery.updates if entry.kind is kinds.DENSE and state[1] in new
    }
    for arrival in delivery.loader.arrivals.values():  # new layers, whose owner shows only once they are in place
        if isinstance(arrival.tensor, torch.nn.Parameter) and arrival.memory in new:
            for each in (arrival, delivery.loader.arrivals.get(id(arrival.tensor.grad))):
                if each is not None and each.memory is not None:
                    moves.setdefault(each.memory, changed[0][1])
    full = [
        device
        for device, size in _by_device((each.nbytes, to) for each, to in moves.items()).items()
        if size > _free(device)
    ]
    leaving = [owner for owner, home in homes if home in full and any(owner is each for each, _ in changed)]
    _to_the_cpu(
        list({entry: entry.obj for owner in leaving for entry in held[id(owner)] if entry.kind is kinds.DENSE}.values())
    )
    if not leaving:
        return []
    where = ", ".join(map(str, full))
    return [f"{where} has no room for the new weights, so the notebook has {_names(leaving)} on the CPU now."]


def _to_the_cpu(found: Sequence[torch.Tensor]) -> None:
    """In place, and so that each buffer keeps its entry in the table."""
    parts = [(tensor, tensors.take_apart(tensor)) for tensor in found]
    with tensors.plain_torch():
        for tensor, (buffer, view, _, grad) in parts:
            if buffer is not None:
                buffer.move_to(CPU)
            if grad is not None:
                tensor.grad = None
            tensor.data = tensors.view_onto(buffer, view)
        for tensor, (_, _, _, grad) in parts:
            if grad is not None:
                tensor.grad = grad.cpu()
    accelerator.empty_cache()
