"""Keeps optimizers pointing at a model whose parameters are replaced: by shards, by proxies, or by loaded ones."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from nbddp._compat import dtensors
from nbddp._rank import context
from nbddp._rank.distributed.beside import parameters_of
from nbddp._rank.sharded import proxies
from nbddp._rank.sharded.proxies import Key, Shard
from nbddp._transfer.memory import tensors

Replacement = Callable[[torch.Tensor], torch.Tensor | None]


@dataclass
class _Record:
    key: Key
    outline: Key  # which optimizers of one class over the same shards share
    states: dict[tuple[Key, Any], Shard] = field(default_factory=dict)  # by the parameter's key and the state's name
    has_stepped: bool = False  # since it was last parked


_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()
steps: Counter[Key] = Counter()  # in this job, by outline


def all_live() -> list[Optimizer]:
    """Nothing leads from a parameter to its optimizer. The search is short, since the fork server froze its objects."""
    found = (obj for obj in gc.get_objects() if issubclass(type(obj), Optimizer))
    return [each for each in found if "param_groups" in vars(each) and "state" in vars(each)]


def _shards_of(optimizer: Optimizer) -> dict[int, Shard]:
    """By the id of each of its sharded parameters."""
    known = {id(shard.tensor): shard for shard in proxies.live()}
    return {id(each): known[id(each)] for each in parameters_of(optimizer) if id(each) in known}


def outline(optimizer: Optimizer) -> Key | None:
    """None for one that has no shards."""
    keys = [shard.key for shard in _shards_of(optimizer).values()]
    return (type(optimizer).__name__, len(keys), keys[0], keys[-1]) if keys else None


def _record(optimizer: Optimizer) -> _Record | None:
    if optimizer not in _records and (found := outline(optimizer)) is not None:
        _records[optimizer] = _Record(proxies.new_key(found), found)
    return _records.get(optimizer)


def order(optimizer: Optimizer) -> tuple[float, ...]:
    """To sort by age, in the same way on all ranks. One that has never stepped is the newest."""
    return (_records[optimizer].key[0], _records[optimizer].key[-1]) if optimizer in _records else (math.inf,)


def has_shards(obj: Any) -> bool:
    """Whether it is an optimizer over a sharded model."""
    return issubclass(type(obj), Optimizer) and obj in _records


def proxies_on_devices() -> dict[int, list[torch.Tensor]]:
    """By an optimizer's id, the proxies through which the object table holds its state's device memory.

    One of the notebook's that has stepped in this job is left out, since the notebook is owed that step.
    """
    found = {}
    for optimizer, record in list(_records.items()):
        entry = proxies.table.entry_of(optimizer)
        if entry is not None and not (entry.shared and record.has_stepped):
            on_a_device = (each for each in record.states.values() if not each.tensor.is_cpu)
            found[id(optimizer)] = [each.proxy for each in on_a_device if each.proxy is not None]
    return found


def meet(optimizer: Optimizer) -> None:
    """Before its first step in a job. It may have been made before a plain `fully_shard`."""
    if context.current is not None and proxies.live():
        follow([optimizer], shard_for)
        _record(optimizer)


def count_step(optimizer: Optimizer) -> None:
    if _records and (record := _records.get(optimizer)) is not None:
        steps[record.outline] += 1
        record.has_stepped = True


def shard_for(tensor: torch.Tensor) -> torch.Tensor | None:
    return None if (shard := proxies.of(tensor)) is None else shard.tensor


def _replace_parameters(optimizer: Optimizer, replacement: Replacement) -> list[torch.Tensor]:
    """In place, and in the same order. Gives the new ones."""
    new = {id(old): found for old in parameters_of(optimizer) if (found := replacement(old)) is not None}
    if new:
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(id(each), each) for each in group["params"]]
        states = [(new.get(id(key), key), state) for key, state in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(states)
    return list(new.values())


def follow(optimizers: Iterable[Optimizer], replacement: Replacement) -> None:
    """Give them the new parameters, and lay out their state as those are."""
    for optimizer in optimizers:
        replaced = _replace_parameters(optimizer, replacement)
        shards = _shards_of(optimizer) if replaced and context.current is not None else {}
        for parameter in replaced:
            state = optimizer.state.get(parameter, {})
            for name, old in list(state.items()):
                if not isinstance(old, torch.Tensor):
                    continue
                state[name] = new = _laid_out_like(parameter, old, optimizer.defaults)
                if (known := proxies.of(old)) is not None and known.is_intact():
                    known.tensor = new
                elif new is not old and id(parameter) in shards and tensors.is_dense(old):
                    shard = _new_shard(optimizer, shards[id(parameter)], name, new, old)
                    proxies.note_origin(shard, old)
                    shard.empty_out()
                    shard.forward()


def _laid_out_like(parameter: torch.Tensor, old: torch.Tensor, defaults: dict[str, Any]) -> torch.Tensor:
    values = proxies.values_of(old)
    if dtensors.have_one_layout(parameter, values) and values.device == parameter.device:
        return values  # type: ignore[no-any-return]
    if old.shape != parameter.shape or not old.dim() or (values is old and not dtensors.is_sharded(parameter)):
        return old
    new = torch.empty_like(parameter.detach(), dtype=old.dtype)
    if values is None:  # as Adagrad makes it, for a parameter on the meta device
        return new.fill_(defaults.get("initial_accumulator_value", 0))
    proxies.fill(new, values)
    return new


def _new_shard(optimizer: Optimizer, owner: Shard, name: Any, tensor: Any, original: torch.Tensor | None) -> Shard:
    record = _record(optimizer)
    assert record is not None
    is_remote = owner.is_remote if original is None else original.is_meta
    shard = Shard((*record.key, owner.key, str(name)), tensor, original, is_remote=is_remote)
    record.states[owner.key, name] = shard
    return shard


def park(optimizer: Optimizer) -> None:
    """Put proxies in place of its shards. Those of its parameters are there already."""
    if not (owners := _shards_of(optimizer)) or (record := _record(optimizer)) is None:
        return
    earlier, record.states, record.has_stepped = record.states, {}, False
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {}) if id(parameter) in owners else {}
        for name, value in list(state.items()):
            if dtensors.is_sharded(value):
                owner = owners[id(parameter)]
                shard = earlier.get((owner.key, name)) or _new_shard(optimizer, owner, name, value, None)
                record.states[owner.key, name], shard.tensor = shard, value
                shard.is_remote &= owner.is_remote
                state[name] = shard.empty_out()
    _replace_parameters(optimizer, lambda each: owners[id(each)].proxy if id(each) in owners else None)


def make_whole(optimizer: Optimizer, parameters: set[int]) -> None:
    """A collective. Give the proxies in its state of these parameters, by id, values of their own."""
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {}) if id(parameter) in parameters else {}
        for name, value in list(state.items()):
            if (shard := proxies.of(value)) is not None:
                state[name] = shard.dissolve()
    if not parameters.isdisjoint(map(id, parameters_of(optimizer))):
        _records.pop(optimizer, None)
