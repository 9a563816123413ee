"""Decides for each outermost call of a model whether it is split, and makes it."""

from __future__ import annotations

import contextlib
import enum
import functools
import numbers
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbddp._compat import dtensors, internals
from nbddp._devices import accelerator
from nbddp._rank.auto import mirroring, nests
from nbddp._rank.auto.nests import Path
from nbddp._rank.auto.splitting import lazy_rows, model_state, row_collectives, trial_call
from nbddp._rank.auto.splitting.across_rows import AcrossRows
from nbddp._rank.auto.splitting.averaging import Averaging
from nbddp._rank.auto.splitting.row_collectives import Cut
from nbddp._rank.auto.splitting.trial_call import ModelCall, Plan, Verdict
from nbddp._transfer.pickling import wrappers

_PLAIN = (type(None), numbers.Number, str, bytes, enum.Enum, slice, torch.dtype, torch.device, torch.Size)
_JOINED_AT_ONCE = 16 << 10  # bytes
# Of the parameters of a model that runs whole, the part that one of its own must have to be worth joining.
_LARGE_LAYER, _LARGE_BLOCK = 1 / 4, 1 / 100
_MOST_KINDS = 32  # of call, for one model
_SAMPLED = 4096  # values of an input, by which the ranks are compared


@dataclass
class _Kind:
    """What is known of one kind of call."""

    verdict: Verdict
    functions: set[Any] | None = None  # that its split calls have run


@dataclass
class _Known:
    size: int  # of its parameters
    kinds: dict[Any, _Kind] = field(default_factory=dict)
    calls: int = 0  # that were split
    has_had_rows: bool = False  # enough for all ranks
    is_noted: bool = False  # as running whole


class _Whole(Exception):
    """This call is not split, for the given reason."""

    def __init__(self, why: str | None, *, may_split_parts: bool = False) -> None:
        self.why, self.may_split_parts = why, may_split_parts


class Splitter:
    def __init__(self, mirror: mirroring.Mirror) -> None:
        self.averaging = Averaging(mirror)
        self._mirror = mirror
        self._known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()
        self._mode: AcrossRows | None = None  # in a split call
        self._outer_size: float | None = None  # of the model that runs whole around this call; infinite: no parts

    def call(self, run: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
        if (known := self._known.get(model)) is None or not known.size:
            _refuse_sharded(model)
            sizes = (each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
            known = self._known[model] = _Known(sum(sizes))
        outer = self._outer_size
        if not known.size or known.size < (outer or 0) * (_LARGE_BLOCK if model._modules else _LARGE_LAYER):
            return run(*args, **kwargs)
        survey = model_state.survey(model)
        self.averaging.follow(survey.tensors)
        if outer is None:
            wrappers.local_of(wrappers.unwrap(model)).replicated = True
        with self._mirror.timer.span("models") if outer is None else contextlib.nullcontext():
            try:
                return self._split(run, model, (args, kwargs), known, survey)
            except _Whole as whole:
                why, may_split_parts = whole.why, whole.may_split_parts
            if why is not None and outer is None and not known.is_noted:
                known.is_noted = True
                name = type(wrappers.unwrap(model)).__name__
                parts = " Its large parts are split where they can be." if may_split_parts and model._modules else ""
                self._mirror.note((name, why), f"{name} runs whole on every rank, since {why}.{parts}")
            self._outer_size = (outer or known.size) if may_split_parts else float("inf")
            try:
                return run(*args, **kwargs)
            finally:
                self._outer_size = outer

    def _split(self, run: Any, model: nn.Module, given: Any, known: _Known, survey: model_state.Survey) -> Any:
        leaves = nests.leaves(given)
        rows = self._rows_of(leaves, known, survey)
        if lazy := {path: leaf.join() for path, leaf in leaves.items() if type(leaf) is lazy_rows.LazyRows}:
            given, leaves = nests.replaced(given, lazy), {**leaves, **lazy}
        call = ModelCall(model, run, given, leaves, rows, survey.tensors)
        candidates = [path for path, leaf in leaves.items() if _has_rows(leaf) and len(leaf) == rows]
        form = [(path, _form_of(leaf), path in candidates) for path, leaf in leaves.items()]
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(leaves[candidates[0]].device.type)
        key = survey.settings, tuple(form), modes, rows < 2 * self._mirror.size
        if (kind := known.kinds.get(key)) is None:
            if len(known.kinds) >= _MOST_KINDS:
                raise _Whole("its calls keep changing their form")
            kind = _Kind(self._judge(call, candidates))
            if kind.verdict.plan is None and kind.verdict.why_not is None:
                raise _Whole(None if known.calls else "its rows are all alike, and so cannot show how it treats them")
            known.kinds[key] = kind
        if kind.verdict.plan is None:
            raise _Whole(kind.verdict.why_not, may_split_parts=True)
        known.calls += 1
        with self._mirror.timer.span("split"):
            return self._run_split(call, candidates, kind, known.calls)

    def _rows_of(self, leaves: dict[Path, Any], known: _Known, survey: model_state.Survey) -> int:
        """Raises `_Whole` for what needs no trial."""
        if internals.find(torch, "_C._functorch.maybe_current_level", lambda: None)() is not None:
            raise _Whole("it is called under torch.func")
        for leaf in leaves.values():
            if isinstance(leaf, torch.Tensor):
                is_plain = type(leaf) in (torch.Tensor, nn.Parameter, lazy_rows.LazyRows) or not _dispatches(leaf)
                if not is_plain or leaf.layout is not torch.strided or leaf.is_nested or leaf.is_meta:
                    raise _Whole("it is given a tensor that is not dense")
            elif not isinstance(leaf, _PLAIN):
                raise _Whole(f"it is given a {type(leaf).__name__}, which cannot be cut into rows")
        rows = next((len(leaf) for leaf in leaves.values() if _has_rows(leaf)), 0)
        if rows < self._mirror.size:
            is_news = bool(leaves) and not known.has_had_rows  # and not a short last batch
            raise _Whole(f"it is given {rows} row{'s' * (rows != 1)}, fewer than the ranks" if is_news else None)
        known.has_had_rows = True
        if any(map(nn.parameter.is_lazy, survey.tensors)):
            raise _Whole(None)
        hooked = (model_state.has_gradient_hooks(each, each in self.averaging) for each in survey.tensors)
        if survey.is_hooked or (torch.is_grad_enabled() and any(hooked)):
            raise _Whole("it has hooks, which would see only one rank's rows", may_split_parts=True)
        return rows

    def _judge(self, call: ModelCall, candidates: list[Path]) -> Verdict:
        """A collective."""
        mirror = self._mirror
        mirror.timer.skip_this_step()
        mirror.meet("a model's call", call.rows)
        with mirror.privately():
            own = trial_call.judge(call, candidates, mirror.rank, has_single_rows=call.rows < 2 * mirror.size)
        everyones = mirror.gather("a model's call", (own.plan, own.why_not, len(own.outer_leaves)))
        if why_not := next((each[1] for each in everyones if each[1] is not None), None):
            return Verdict(why_not=why_not)
        if any(each[0] is None for each in everyones):
            return Verdict()
        if any(each != everyones[0] for each in everyones):
            return Verdict(why_not="what it does depends on the values of the rows")
        assert own.plan is not None
        if (own.plan.has_sums or own.plan.draws_on) and (wrappers.compile_options(call.model) or (None, False))[1]:
            return Verdict(why_not="fullgraph=True leaves no room to compute its statistics or losses over all ranks")
        self.averaging.follow(own.outer_leaves)
        return Verdict(own.plan)

    def _run_split(self, call: ModelCall, candidates: list[Path], kind: _Kind, count: int) -> Any:
        mirror, plan = self._mirror, kind.verdict.plan
        assert plan is not None
        cut, new = Cut(0, row_collectives.shares(call.rows, mirror.size)), {}
        for path, leaf in call.leaves.items():
            needs_gradient = isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()
            if path in plan.by_rows:
                new[path] = row_collectives.Take.apply(leaf, cut) if needs_gradient else cut.own(leaf)
            elif needs_gradient:
                new[path] = row_collectives.Enter.apply(leaf)
        with _own_draws(mirror.rank, plan) as seed:
            mode = AcrossRows(seed, shares_one_element_draws=plan.has_one_element_draws)
            with self._within(mode):
                output = call.with_leaves(new)
        outputs = nests.leaves(output, into_objects=True)
        is_news = kind.functions is not None and not mode.used <= kind.functions
        kind.functions = mode.used.union(kind.functions or ())
        is_news |= outputs.keys() != plan.outputs.keys()
        outline = None if outputs.keys() != plan.outputs.keys() else _outline(outputs, plan, cut.sizes[mirror.rank])
        checksum = _checksum(call.leaves[plan.by_rows[0]], count)
        news = mirror.meet(
            "a model's call", call.rows, number=0 if is_news else mirroring.digest(outline), checksum=checksum
        )
        if len(set(news)) > 1 or is_news:
            plan = self._judge_again(call, candidates, kind, outputs, cut)
        return nests.replaced(output, _joined(outputs, plan, cut))

    def _judge_again(
        self, call: ModelCall, candidates: list[Path], kind: _Kind, outputs: dict[Path, Any], cut: Cut
    ) -> Plan:
        """The call has run other code than those before, or has given something else."""
        before, verdict, mirror = kind.verdict.plan, self._judge(call, candidates), self._mirror
        assert before is not None
        plan = before if verdict.plan is None and verdict.why_not is None else verdict.plan
        fits = plan is not None and plan.by_rows == before.by_rows and plan.outputs.keys() == outputs.keys()
        outline = _outline(outputs, plan, cut.sizes[mirror.rank]) if plan is not None and fits else None
        digests = mirror.meet("a model's call", number=0 if outline is None else mirroring.digest(outline))
        if plan is not None and digests[0] and len(set(digests)) == 1:
            kind.verdict = Verdict(plan)
            return plan
        why = verdict.why_not or "the form of its output depends on the values of the rows"
        kind.verdict = Verdict(why_not=why)
        if before.has_state:
            raise RuntimeError(
                f"{type(call.model).__name__} has begun to do something that cannot be split: {why}. This call has "
                "changed its state already, and cannot be made again. Choose between the two ways by an argument or an "
                "attribute that is True or False, which nbddp sees in time, or leave auto out."
            )
        raise _Whole(why, may_split_parts=True)

    @contextlib.contextmanager
    def _within(self, mode: AcrossRows) -> Iterator[None]:
        before, self._mode = self._mode, mode
        try:
            with self._mirror.privately(), mode:
                yield
        finally:
            self._mode = before

    def carried(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function as it would run now, for an activation checkpoint to call during the backward pass."""
        mirror, outer_size, is_private = self._mirror, self._outer_size, mirroring.of_the_program() is None
        mode = self._mode.fork() if type(self._mode) is AcrossRows else None

        @functools.wraps(function)
        def again(*args: Any, **kwargs: Any) -> Any:
            if not mirror.is_in_backward:
                return function(*args, **kwargs)
            if mode is not None:
                with self._within(mode.fork()):
                    return function(*args, **kwargs)
            before = mirror.is_private, mirror.thread, self._outer_size
            mirror.is_private, mirror.thread, self._outer_size = is_private, threading.get_ident(), outer_size
            try:
                return function(*args, **kwargs)
            finally:
                mirror.is_private, mirror.thread, self._outer_size = before

        return again


def _refuse_sharded(model: nn.Module) -> None:
    if any(map(dtensors.is_sharded, model.parameters())):
        raise RuntimeError(
            "This model is sharded over the ranks, and auto needs a whole one on each. Leave out auto. If an earlier "
            "cell has sharded it and it fits one GPU, add --fresh to start ranks that get it whole."
        )


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() > 0


def _dispatches(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _form_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dim(), leaf.dtype, leaf.requires_grad
    return model_state.setting_of(leaf)


@contextlib.contextmanager
def _own_draws(rank: int, plan: Plan) -> Iterator[int]:
    """Within, each rank has other random numbers. Gives a seed that all share."""
    device = accelerator.current()
    on_cpu, on_device = torch.get_rng_state(), accelerator.random_state(device)
    drawn = int(torch.randint(2**62, (), device="cpu"))
    seed = mirroring.digest((drawn, [state.tolist() for state in on_device.values()] if plan.draws_on else None))
    torch.default_generator.manual_seed(mirroring.digest((seed, rank)))
    accelerator.seed(device, mirroring.digest((seed, rank)))
    try:
        yield seed
    finally:
        torch.set_rng_state(on_cpu)
        accelerator.set_random_state(device, on_device)
        for kind in sorted(plan.draws_on):  # so that the next call has another seed
            torch.rand(1, device=kind)


def _outline(outputs: dict[Path, Any], plan: Plan, rows: int) -> list[Any]:
    """What must be the same on all ranks for the outputs to be joined."""
    outline: list[Any] = []
    for path, leaf in outputs.items():
        shape = list(leaf.shape) if isinstance(leaf, torch.Tensor) else None
        if shape is not None and (along := plan.outputs[path]) is not None:
            outline.append([size / rows if dim == along else size for dim, size in enumerate(shape)])
        else:
            outline.append(leaf if isinstance(leaf, _PLAIN) else shape)
    return outline


def _checksum(rows: torch.Tensor, count: int) -> float:
    """Reading a device's values waits for it, so there only some calls are compared."""
    if not rows.numel() or rows.is_complex() or not (rows.is_cpu or count.bit_count() == 1 or not count % 64):
        return 0.0
    corner: Any = (..., *[slice(8)] * min(2, rows.dim() - 1))
    sample = rows.detach()[corner].flatten()[:_SAMPLED].float().abs()
    return float(sample @ torch.arange(len(sample), device=sample.device).float().cos().square())


def _joined(outputs: dict[Path, Any], plan: Plan, cut: Cut) -> dict[Path, Any]:
    tensors = {path: leaf for path, leaf in outputs.items() if isinstance(leaf, torch.Tensor)}
    rows = cut.sizes[torch.distributed.get_rank()]
    by_id: dict[int, Any] = {}  # one tensor may be at several places
    for path, own in tensors.items():
        if id(own) in by_id:
            continue
        if (dim := plan.outputs[path]) is None:
            by_id[id(own)] = row_collectives.Leave.apply(own) if own.grad_fn is not None else own
            continue
        each_has = own.shape[dim] // rows
        along = Cut(dim, tuple(size * each_has for size in cut.sizes))
        is_small = own.nbytes // rows * sum(cut.sizes) <= _JOINED_AT_ONCE
        join = row_collectives.Join.apply if is_small or len(tensors) == 1 else lazy_rows.deferred
        by_id[id(own)] = join(own, along)
    return {path: by_id[id(own)] for path, own in tensors.items()}
