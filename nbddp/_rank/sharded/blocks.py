"""Chooses the parts of a model that are gathered one at a time."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import nn

from nbddp._compat import internals

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

Choice = tuple[type | str, ...]  # classes or their names; with none, nbddp chooses


def choice_from(shard: Any) -> Choice | None:
    """What `prepare`'s `shard` asks for. None for no sharding."""
    if shard is True or shard is False or shard is None:
        return () if shard else None
    given = tuple(shard) if isinstance(shard, (list, tuple, set, frozenset)) else (shard,)
    if not given or not all(
        isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module)) for each in given
    ):
        raise TypeError(f"shard takes True, or the classes of the model's blocks, as in shard=[Block], not {shard!r}.")
    return given


def of(model: nn.Module, choice: Choice) -> list[nn.Module]:
    """The inner ones first, as `fully_shard` needs them. The model itself takes the parameters that are in none."""
    inner = [each for each in model.modules() if each is not model]
    for wanted in choice:
        if not any(_is_a(each, wanted) for each in model.modules()):
            has = ", ".join(sorted({type(each).__name__ for each in inner if _size(each)}))
            name = getattr(wanted, "__name__", wanted)
            raise ValueError(f"The model has no {name} to shard by. It has: {has or 'no layer with parameters'}.")
    named = choice or {name for each in model.modules() for name in internals.find(each, "_no_split_modules") or ()}
    found = [each for each in inner if any(_is_a(each, wanted) for wanted in named)]
    if not found and not choice:
        found = _repeated(model, _size(model), in_containers_only=False)
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    return [each for each in dict.fromkeys(reversed(found)) if _can_be_called(each) and _stands_alone(each, uses)]


def _is_a(module: nn.Module, wanted: type | str) -> bool:
    if isinstance(wanted, str):
        return any(cls.__name__ == wanted for cls in type(module).__mro__)
    return isinstance(module, wanted)


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(
        module, (nn.ParameterList, nn.ParameterDict)
    )


def _stands_alone(block: nn.Module, uses: Counter[int]) -> bool:
    """A weight that is tied to one outside the block must be gathered with all that use it."""
    own = Counter(id(each) for module in block.modules() for each in module.parameters(recurse=False))
    return bool(own) and all(uses[key] == count for key, count in own.items())


def _repeated(parent: nn.Module, total: int, *, in_containers_only: bool) -> list[nn.Module]:
    children = [each for each in parent.children() if _size(each)]
    counts, found = Counter(map(type, children)), []
    for child in children:
        is_in_a_series = isinstance(parent, _CONTAINERS) or (not in_containers_only and _may_be_a_block(child))
        if counts[type(child)] > 1 and is_in_a_series and _can_be_called(child):
            found.append(child)
            if _size(child) > total / 4:  # such as an encoder, or a stage of a convolutional network
                found += _repeated(child, total, in_containers_only=True)
        else:
            found += _repeated(child, total, in_containers_only=in_containers_only)
    return found


def _may_be_a_block(module: nn.Module) -> bool:
    """Not a norm, which is too small for a collective, nor an embedding, whose weight is often read directly."""
    return not isinstance(module, nn.Embedding) and any(each.dim() > 1 for each in module.parameters())
