"""Finds the parameters that train beside a prepared model, such as a temperature or the weights of a loss.

Those of an optimizer that also holds the model's are taken up at once. Those of another optimizer are taken up when a
backward pass reaches them along with the model, so that a model which a rank trains by itself is left alone.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from nbddp._rank.distributed import roll_call, tensor_collectives

_FSDP_MARKS = frozenset(["_is_flat_param", "_fsdp_flattened"])
_FEW = 16  # values, as of a temperature or of the weights of several losses

batch_rows: int | None = None  # of the latest batch that the loop drew or gave a wrapper


def is_whole(parameter: Any) -> bool:
    """Whether it is trainable, and no shard of FSDP's."""
    is_shard = type(parameter) not in (nn.Parameter, torch.Tensor) or not _FSDP_MARKS.isdisjoint(vars(parameter))
    return not is_shard and parameter.requires_grad


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class Watch:
    """Calls a hook for each of some parameters when a backward pass has given it its gradient.

    The hooks are on autograd's nodes and not on the tensors, so that no copy of a parameter has them. The garbage
    collector cannot see into a node, so a hook must not hold the watch.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], hook_for: Callable[[int], Callable[..., None]]) -> None:
        self.parameters = list(parameters)
        with torch.inference_mode(False):
            self._nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in self.parameters]
        self._handles = [node.register_hook(hook_for(at)) for at, node in enumerate(self._nodes)]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.parameters, self._nodes, self._handles = [], [], []

    __del__ = close


class Outsiders:
    """The optimizers' parameters that are in no wrapper, and have not been taken up."""

    def __init__(self, on_reached: Callable[[], None]) -> None:
        self._on_reached = on_reached
        self._watches: weakref.WeakKeyDictionary[torch.optim.Optimizer, Watch | None] = weakref.WeakKeyDictionary()
        self._reached: dict[weakref.ref[torch.optim.Optimizer], None] = {}  # since their last steps, in order
        self._refused: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __contains__(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer in self._watches

    @property
    def any_reached(self) -> bool:
        return bool(self._reached)

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        self._watches.setdefault(optimizer, None)

    def watch(self, covered: Collection[int]) -> bool:
        """Anew, since parameters move and come. `covered` has the ids of those to leave out. Says if there are any."""
        for optimizer in list(self._watches):
            held = [] if optimizer in self._refused else parameters_of(optimizer)
            outside = [each for each in held if id(each) not in covered and is_whole(each) and each.is_leaf]
            self._watches[optimizer] = Watch(outside, self._hook_for(optimizer)) if outside else None
        return any(self._watches.values())

    def _hook_for(self, optimizer: torch.optim.Optimizer) -> Callable[[int], Callable[..., None]]:
        key, reached, tell = weakref.ref(optimizer), self._reached, self._on_reached

        def hook(*_: Any) -> None:
            reached[key] = None
            tell()

        return lambda _: hook

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._reached.pop(weakref.ref(optimizer), None)

    def sharing_with(self, places: dict[int, int]) -> list[torch.optim.Optimizer]:
        """The optimizers that have both outsiders and some of a model's parameters, whose places are given by id."""
        firsts = {
            optimizer: min((places[id(each)] for each in parameters_of(optimizer) if id(each) in places), default=None)
            for optimizer, watch in list(self._watches.items())
            if watch is not None
        }
        return sorted((each for each in firsts if firsts[each] is not None), key=lambda each: firsts[each] or 0)

    def reached(self, *, with_the_model: bool) -> list[torch.optim.Optimizer]:
        """The other optimizers whose parameters belong with the model's."""
        watches = {each: self._watches.get(each) for key in self._reached if (each := key()) is not None}
        found = []
        for optimizer, watch in watches.items():
            if watch is None:
                continue
            if _belong_to_all(watch.parameters, with_the_model=with_the_model):
                found.append(optimizer)
            elif with_the_model:
                self._refused.add(optimizer)
                self._watches[optimizer] = None
        return found

    def take_up(self, optimizers: list[torch.optim.Optimizer], *, must_be_equal: bool) -> list[torch.Tensor]:
        """Their outsiders, with rank 0's values. None are taken up unless all ranks have the same."""
        watches = [self._watches.get(each) for each in optimizers]
        parameters = list(dict.fromkeys(each for watch in watches if watch is not None for each in watch.parameters))
        if not parameters:
            return []
        outline = [[*each.shape, str(each.dtype), str(each.tolist()) if must_be_equal else ""] for each in parameters]
        everyones = roll_call.of_all(("nbddp.prepare", "beside"), outline)
        for optimizer in optimizers:
            self._watches[optimizer] = None
        if everyones is None or any(each != everyones[0] for each in everyones):
            self._refused.update(optimizers)
            return []
        tensor_collectives.broadcast_values(parameters)
        return parameters


def _belong_to_all(parameters: list[torch.Tensor], *, with_the_model: bool) -> bool:
    if not all(map(_is_a_weight, parameters)):
        return False
    if with_the_model:
        return not any(map(_has_a_row_per_sample, parameters)) or bool(_holders_of(parameters))
    return sum(each.numel() for each in parameters) <= _FEW and not any(map(_is_a_layer, _holders_of(parameters)))


def _is_a_weight(tensor: torch.Tensor) -> bool:
    """A plain tensor, unless it is tiny, is an input, such as an adversarial perturbation."""
    return type(tensor) is nn.Parameter or (tensor.dim() < 2 and tensor.numel() <= _FEW)


def _has_a_row_per_sample(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and len(tensor) == batch_rows


def _is_a_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn") and hasattr(module, "weight")


def _holders_of(parameters: list[torch.Tensor]) -> list[nn.Module]:
    modules = (obj for obj in gc.get_objects() if issubclass(type(obj), nn.Module) and "_parameters" in vars(obj))
    ids = set(map(id, parameters))
    return [module for module in modules if not ids.isdisjoint(map(id, module._parameters.values()))]
