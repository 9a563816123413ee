"""Samples what each rank has trained, now and then and at the job's end, for the kernel to compare."""

from __future__ import annotations

import operator
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbddp._compat import dtensors, internals, user_code
from nbddp._protocol import messages
from nbddp._rank.distributed import beside, ddp, gradients, seeding, tensor_collectives
from nbddp._rank.loop import fingerprints
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code

_COMPARED_AFTER = frozenset([1, 8, 64])  # steps; a warm-up hides the drift at first
_THEN_EVERY = 128  # since layers are unfrozen late
_NAMES_A_RANK = re.compile(r"(^|_)(rank|process_index)$", re.IGNORECASE)
_SETS_A_RATE = re.compile(r"""\[["']lr["']\]\s*[-+*/]?=(?!=)|(sched|plateau)\w*\.step\(""")
_NAMELESS = "the optimizer's own tensor"
_MOST_IN_THE_LOOP = 32  # parameters
_SMALL = 4096  # values in parameters that are in no model, up to which they are held until the job's end


@dataclass(eq=False)
class _Record:
    """One model's training in this job, or that of an optimizer's parameters that are in no model."""

    key: tuple[Any, ...]  # the same on all ranks that do the same
    parameters: list[torch.Tensor]
    labels: list[str]
    trainable: list[bool]  # at first
    is_wrapped: bool
    is_beside: bool = False
    is_from_notebook: bool = False
    first: list[messages.WeightSample] = field(default_factory=list)
    steps: int = 0
    first_rates: list[float] = field(default_factory=list)
    rates: dict[int, list[Any]] = field(default_factory=dict)  # by optimizer
    step_line: tuple[str, int] | None = None
    plateau_line: tuple[str, int] | None = None
    rate_line: tuple[str, int] | None = None
    version: int = 0  # of the first parameter, at the latest step
    on_shares: bool = False
    dataset: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def facts(self, *, thoroughly: bool) -> messages.Training:
        chosen = [at for at, each in enumerate(self.parameters) if each.requires_grad or self.trainable[at]]
        if not thoroughly:
            chosen = chosen[:: len(chosen) // _MOST_IN_THE_LOOP + 1]
        return messages.Training(
            [self.labels[at] for at in chosen],
            self.first,
            fingerprints.of_weights([self.parameters[at] for at in chosen], thoroughly=thoroughly),
            self.steps,
            self.first_rates,
            [float(rate) for rates in self.rates.values() for rate in rates if rate is not None],
            self.step_line,
            self.plateau_line,
            self.rate_line,
            (self.version, _version_of(self.parameters[0])),
            self.is_wrapped,
            self.is_beside,
            self.is_from_notebook,
            self.on_shares,
            self.dataset,
        )


class Replicas:
    """For one job. A record is kept on its model, so that it holds no memory that the job has dropped."""

    def __init__(self, post: Callable[[messages.Evidence], None], *, is_cell: bool) -> None:
        self._post, self._is_cell = post, is_cell
        self._by_optimizer: weakref.WeakKeyDictionary[Any, tuple[int, list[_Record]]] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that were wrapped and called
        self._loose: dict[Any, _Record] = {}
        self._counts: Counter[Any] = Counter()
        self._collectives: int | None = None  # before the first step
        self.from_notebook: set[int] = set()  # the ids of parameters
        self.names_rank = self.has_sends = self.returns = self.is_mirrored = False
        self.saved: dict[str, tuple[str, int]] = {}

    def note_code(self, uses: code.Uses) -> None:
        """Of a function that the job reaches, or of its cell."""
        self.names_rank = self.names_rank or any(map(_NAMES_A_RANK.search, (*uses.words, *uses.strings)))

    def note_wrapper(self, wrapper: Any) -> None:
        """At a forward pass, now and then."""
        model = wrappers.unwrap(wrapper)
        self._models.add(model)
        wrappers.local_of(model).steps_alone |= gradients.steps_alone(wrapper)

    def note_plateau(self, optimizer: Any) -> None:
        for record in self._by_optimizer.get(optimizer, (0, []))[1]:
            record.plateau_line = user_code.line()

    def note_data(self, optimizer: Any, *, is_share: bool, dataset: Callable[[], int | None]) -> None:
        for record in self._by_optimizer.get(optimizer, (0, []))[1]:
            if not record.is_wrapped:
                # An optimizer that shards by itself steps flat tensors, which are in no model.
                record.on_shares |= is_share and not record.labels[0].startswith(_NAMELESS)
                record.dataset = None if is_share else dataset()

    def note_file(self, path: str) -> None:
        if self._collectives is not None and (line := user_code.line()) is not None and len(self.saved) < 64:
            self.saved[path] = line

    def before_step(self, optimizer: Any, taken: int, trained: Callable[[], Mapping[nn.Module, str]]) -> None:
        """`taken` counts this optimizer's earlier steps."""
        is_due = taken in _COMPARED_AFTER or not taken % _THEN_EVERY
        if (known := self._by_optimizer.get(optimizer)) is None:
            known = self._by_optimizer[optimizer] = self._meet(optimizer, trained())
        number, records = known
        if is_due and taken:
            self._compare(records, taken)
        rates = [group.get("lr") for group in optimizer.param_groups]
        for record in records:
            record.steps += 1
            record.rates[number], record.version = rates, _version_of(record.parameters[0])

    def _compare(self, records: list[_Record], taken: int) -> None:
        for wrapper in ddp.live():
            self.note_wrapper(wrapper)
        if not fingerprints.may_read_weights():
            return
        for record in records:
            if not self._is_excused(record):
                # By the count of collectives, what one rank has trained by itself is not paired with another's.
                key = record.key, taken, tensor_collectives.count() if record.is_wrapped else None
                facts = messages.Replicas({record.key: record.facts(thoroughly=False)}, self._conduct())
                self._post(messages.Evidence("replicas", key, "", facts))

    def _is_excused(self, record: _Record) -> bool:
        models = (model for model in self._models if wrappers.local_of(model).steps_alone)
        held = {id(each) for model in models for each in model.parameters()}
        is_averaged_beside = record.is_wrapped and bool(record.first)
        if self.is_mirrored:
            return not record.is_wrapped
        return id(record.parameters[0]) in held or (bool(held) and is_averaged_beside)

    def _meet(self, optimizer: Any, trained: Mapping[nn.Module, str]) -> tuple[int, list[_Record]]:
        """A number for the optimizer's rates, which a new one for the same parameters takes over, and its records."""
        if self._collectives is None:
            self._collectives = tensor_collectives.count()
        stepped = {id(each): each for each in beside.parameters_of(optimizer)}
        wrapped = [self._of_wrapped(*part) for top, name in trained.items() for part in _replicated_parts(top, name)]
        in_wrappers = ddp.parameters_in_wrappers().union(id(each) for record in wrapped for each in record.parameters)
        records = [record for record in wrapped if not stepped.keys().isdisjoint(map(id, record.parameters))]

        rest = {key: each for key, each in stepped.items() if key not in in_wrappers and beside.is_whole(each)}
        is_beside = not in_wrappers.isdisjoint(stepped)
        for model, name in trained.items():
            named = {f"{name}.{key}": rest.pop(id(each)) for key, each in model.named_parameters() if id(each) in rest}
            if named:
                records.append(self._of_unwrapped(named, _records_on(model), is_beside))
        if rest:
            is_small = sum(each.numel() for each in rest.values()) <= _SMALL
            records.append(self._of_unwrapped(_by_name(rest), self._loose if is_small else {}, is_beside))
        if any(map(_is_sharded_over_all, stepped.values())):  # shards are meant to differ, so only the rates count
            records.append(self._record(self._loose, {"": torch.empty(0, device="cpu")}, is_wrapped=True))
        for record in records:
            record.step_line, record.rate_line = user_code.line(), user_code.find_line(_SETS_A_RATE)
            record.first_rates = record.first_rates or [float(group.get("lr") or 0) for group in optimizer.param_groups]
        return _outline(stepped.values()), records

    def _of_wrapped(self, model: nn.Module, name: str) -> _Record:
        ignored = internals.find(model, "_ddp_params_and_buffers_to_ignore", ())
        named = {f"{name}.{key}": each for key, each in model.named_parameters() if key not in ignored}
        named = {label: each for label, each in named.items() if type(each) is nn.Parameter}
        self._models.add(model)
        return self._record(_records_on(model), named, is_wrapped=True)

    def _of_unwrapped(self, named: dict[str, torch.Tensor], home: dict[Any, _Record], is_beside: bool) -> _Record:
        first = id(next(iter(named.values())))
        record = self._record(home, named, is_wrapped=first in gradients.covered())
        if not record.steps:
            record.is_beside, record.is_from_notebook = is_beside, first in self.from_notebook
            record.first = record.facts(thoroughly=False).now if fingerprints.may_read_weights() else []
        return record

    def _record(self, home: dict[Any, _Record], named: Mapping[str, torch.Tensor], *, is_wrapped: bool) -> _Record:
        parameters = list(named.values())
        key = is_wrapped, _outline(parameters)
        if key not in home or not all(map(operator.is_, home[key].parameters, parameters)):
            self._counts[key] += 1
            trainable = [each.requires_grad for each in parameters]
            home[key] = _Record((*key, self._counts[key]), parameters, list(named), trainable, is_wrapped)
        return home[key]

    def _conduct(self) -> messages.Conduct:
        has_collectives = tensor_collectives.count() != self._collectives
        manual_seed, saved = seeding.latest.manual, dict(self.saved)
        return messages.Conduct(self.names_rank, has_collectives, self.has_sends, manual_seed, saved, self._is_cell)

    def end(self, trained: Mapping[nn.Module, str], *, compares: bool) -> None:
        """Once the job's code is over. With `compares`, all ranks report, even those that trained nothing."""
        for model in list(self._models):
            if compares and wrappers.local_of(model).replicated:  # also if this rank has never stepped it
                self._of_wrapped(model, trained.get(model, type(model).__name__))
        homes = [self._loose, *map(_records_on, {*self._models, *trained})]
        if compares:
            records = [record for home in homes for record in home.values() if record.parameters]
            facts = {each.key: each.facts(thoroughly=True) for each in records if not self._is_excused(each)}
            conduct = self._conduct()._replace(is_over=True, returns=self.returns)
            self._post(messages.Evidence("replicas", "end", "", messages.Replicas(facts, conduct)))
        for home in homes:
            home.clear()
        self._by_optimizer.clear()


def _by_name(parameters: dict[int, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For those that are in no model. The notebook's variables may name them."""
    names = {id(value): name for name, value in code.namespace().items() if issubclass(type(value), torch.Tensor)}
    return {names.get(key, f"{_NAMELESS} {at + 1}"): each for at, (key, each) in enumerate(parameters.items())}


def _records_on(model: nn.Module) -> dict[Any, _Record]:
    return wrappers.local_of(model).records


def _replicated_parts(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """Those that were wrapped in DDP over all ranks, each with its path."""
    for path, module in model.named_modules(prefix=name):
        if (local := vars(module).get(wrappers.LOCAL)) is not None and local.replicated:
            yield module, path


def _outline(parameters: Any) -> int:
    return hash(tuple(tuple(each.shape) for each in parameters))


def _is_sharded_over_all(parameter: torch.Tensor) -> bool:
    return dtensors.is_sharded(parameter) and len(dtensors.holders(parameter)) == torch.distributed.get_world_size()


def _version_of(parameter: torch.Tensor) -> int:
    return int(internals.find(parameter, "_version", 0))
