"""Finds out whether a kind of call can be split, by making it on a few rows: whole, and then in two parts.

Each rank does that by itself, with rows of its own and no collective. The parts are given the whole call's sums over
all rows, and must add up to them. Random draws are constants, and everything that the calls change is put back.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._devices import accelerator, random_streams
from nbddp._rank.auto import nests
from nbddp._rank.auto.nests import Path
from nbddp._rank.auto.splitting import model_state, own_backward
from nbddp._rank.auto.splitting.across_rows import AcrossRows
from nbddp._rank.auto.splitting.probing import Probe, Refusal

_ROW_COUNTS = (5, 7, 11, 13)
_HOOKS_A_GRADIENT = (torch.Tensor.register_hook, torch.Tensor.retain_grad)
_DIFFERENTIATES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_GIVE_PYTHON_VALUES = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)  # with no operator
_DIFFERS = "its rows give other results apart than together"


class ModelCall(NamedTuple):
    model: nn.Module
    run: Callable[..., Any]  # torch's own `__call__` of it
    given: tuple[tuple[Any, ...], dict[str, Any]]
    leaves: dict[Path, Any]  # of `given`
    rows: int
    tensors: list[torch.Tensor]  # the model's

    def with_leaves(self, new: dict[Path, Any]) -> Any:
        args, kwargs = nests.replaced(self.given, new)
        return self.run(*args, **kwargs)


class Plan(NamedTuple):
    """How to split one kind of call."""

    by_rows: tuple[Path, ...]  # the arguments to split
    outputs: dict[Path, int | None]  # the dimension of the rows; None for what is the same on all ranks
    has_sums: bool
    has_state: bool  # a call changes the model, or draws from Python's or NumPy's generator
    draws_on: frozenset[str]
    has_one_element_draws: bool


class Verdict(NamedTuple):
    plan: Plan | None = None
    why_not: str | None = None  # with neither, these rows cannot tell
    outer_leaves: tuple[torch.Tensor, ...] = ()


def judge(call: ModelCall, candidates: list[Path], offset: int, *, has_single_rows: bool) -> Verdict:
    """`candidates` are the arguments that have as many rows as the first. Some may have them by chance."""
    sizes = {size for each in call.tensors for size in each.shape}
    for path, leaf in call.leaves.items():
        if isinstance(leaf, torch.Tensor):
            sizes.update(leaf.shape[path in candidates :])
    count = next((each for each in _ROW_COUNTS if all(size % each for size in sizes)), _ROW_COUNTS[0])
    chosen = [(at * max(1, call.rows // count) + offset) % call.rows for at in range(count)]
    choices = [candidates, *([each for each in candidates if each != out] for out in candidates[:0:-1][:4])]
    reasons, has_gradients = [], torch.is_grad_enabled()
    with _isolated(call), torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        few = {path: call.leaves[path].detach()[chosen] for path in candidates}
        if all(bool((rows == rows[:1]).all()) for rows in few.values()):
            return Verdict()
        for by_rows in dict.fromkeys(map(tuple, [*choices, candidates[:1]])):
            trial = _Trial(call, {path: few[path] for path in by_rows}, count)
            try:
                return trial.verdict(1 if has_single_rows else 2)
            except Refusal as refusal:
                reasons.append(str(refusal))
            except Exception as error:
                if accelerator.is_broken_by(str(error)):
                    raise
                reasons.append(f"it fails on fewer rows, with {type(error).__name__}: {str(error)[:100].strip()}")
    return Verdict(why_not=reasons[0])


@contextlib.contextmanager
def _isolated(call: ModelCall) -> Iterator[None]:
    """The trial prints nothing, compiles nothing, keeps no activations and leaves no cast weights behind."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_gradients))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(model_state.without_zero_weights(call.tensors))
        yield


def _refuse_gradients(_: Any) -> torch.Tensor:
    raise Refusal("it computes gradients itself")


class _Rehearsed(AcrossRows):
    """With no `sums` this is the whole call, which gives torch's own results and only notes its sums."""

    def __init__(self, probe: Probe, sums: list[torch.Tensor] | None) -> None:
        super().__init__(0, shares_one_element_draws=False)
        self.own_sums: list[torch.Tensor] = []
        self._probe, self._sums = probe, sums

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOOKS_A_GRADIENT:
            raise Refusal("it hooks the gradient of an activation")
        if function in _DIFFERENTIATES:
            raise Refusal("it computes gradients itself")
        if function in _GIVE_PYTHON_VALUES and self._probe.is_of_rows(args[0]):
            self._probe.refuse_reading()
        return super().__torch_function__(function, types, args, kwargs)

    def compute(self, function: Any, given: dict[str, Any]) -> torch.Tensor:
        if self._probe.takes_chunks:
            raise Refusal("it computes statistics or a loss over chunks of its batch")
        with self._probe.exempt():
            if self._sums is not None:
                return super().compute(function, given)
            super().compute(function, {**given, **{name: None for name in given if name.startswith("running_")}})
            result: torch.Tensor = function(**given)
            return result

    def total(self, own: torch.Tensor) -> torch.Tensor:
        self.own_sums.append(own.detach())
        if self._sums is None:
            return own
        if len(self.own_sums) > len(self._sums):
            raise Refusal(_DIFFERS)
        return self._sums[len(self.own_sums) - 1]

    def _draw(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


class _Outcome(NamedTuple):
    """Of one call in a trial. Its tensors are copies."""

    outputs: dict[Path, Any]
    sums: list[torch.Tensor]
    effects: Any


class _Trial:
    def __init__(self, call: ModelCall, few: dict[Path, torch.Tensor], count: int) -> None:
        self._call, self._few, self._count, self._tolerance = call, few, count, _tolerance_for(call)

    def verdict(self, first_part: int) -> Verdict:
        own_functions: list[type] = []
        whole, probe = self._run(slice(None), None, lambda nodes: own_functions.extend(map(type, nodes)))
        if own_functions:  # their backward needs the activations
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                self._run(slice(None), None, own_backward.check)
        sizes = first_part, self._count - first_part
        parts = [self._run(rows, whole.sums)[0] for rows in (slice(first_part), slice(first_part, None))]
        if any(each.outputs.keys() != whole.outputs.keys() or len(each.sums) != len(whole.sums) for each in parts):
            raise Refusal("the form of its output depends on the rows")
        if not all(self._agree(whole.effects, each.effects) for each in parts):
            raise Refusal("what it keeps or draws depends on the rows")
        if not self._agree(whole.sums, [a + b for a, b in zip(parts[0].sums, parts[1].sums, strict=True)]):
            raise Refusal(_DIFFERS)
        outputs = {
            path: self._layout(leaf, [each.outputs[path] for each in parts], sizes)
            for path, leaf in whole.outputs.items()
        }
        draws = frozenset(probe.draws_on), probe.has_one_element_draws
        plan = Plan(tuple(self._few), outputs, bool(whole.sums), any(whole.effects), *draws)
        return Verdict(plan, outer_leaves=tuple(probe.outer_leaves.values()))

    def _run(
        self, rows: slice, sums: list[torch.Tensor] | None, look_at: Callable[[list[Any]], object] = len
    ) -> tuple[_Outcome, Probe]:
        """`look_at` gets the nodes of the user's own autograd Functions, while the graph lives."""
        call = self._call
        new = {path: each[rows].clone() for path, each in self._few.items()}
        for path, leaf in call.leaves.items():
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                new[path] = new.get(path, leaf).detach().requires_grad_()
        args, kwargs = given = nests.replaced(call.given, new)
        probe = Probe([new[path] for path in self._few], self._count if sums is None else None)
        mode, streams = _Rehearsed(probe, sums), random_streams.read()
        snapshot, arguments = model_state.Snapshot(call.model), model_state.Snapshot(nn.Module(), given)
        try:
            with mode, probe:
                output = call.run(*args, **kwargs)
            look_at(own_backward.nodes_behind(nests.leaves(output, into_objects=True).values()))
            outputs, own_sums = _copied((nests.leaves(output, into_objects=True), mode.own_sums))
            del output, mode
            has_by_products = probe.has_by_products()
        finally:
            drawn_to = random_streams.read()
            random_streams.write(streams)
            effects = snapshot.restore(), probe.undo(), drawn_to[:2] != streams[:2] and drawn_to[:2]
            has_changed_arguments = bool(arguments.restore())
        if has_changed_arguments:
            raise Refusal("it changes an argument in place")
        if has_by_products:
            raise Refusal("it keeps a result beside its output, as on self or by a hook")
        for leaf in new.values():
            probe.outer_leaves.pop(id(leaf), None)
        return _Outcome(outputs, own_sums, effects), probe

    def _layout(self, whole: Any, parts: list[Any], sizes: tuple[int, int]) -> int | None:
        if all(self._agree(whole, each) for each in parts):
            return None
        if all(type(each) is torch.Tensor and each.layout is torch.strided for each in (whole, *parts)):
            for dim, size in enumerate(whole.shape):
                each_has = size // self._count
                shapes = [(*whole.shape[:dim], each_has * rows, *whole.shape[dim + 1 :]) for rows in sizes]
                if [each.shape for each in parts] == shapes and self._agree(whole, torch.cat(parts, dim)):
                    return dim
        raise Refusal(_DIFFERS)

    def _agree(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, (list, tuple)) and type(theirs) is type(ours):
            return len(ours) == len(theirs) and all(map(self._agree, ours, theirs))
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return ours.keys() == theirs.keys() and self._agree(list(ours.values()), [theirs[key] for key in ours])
        if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
            return ours is theirs or (type(ours) is type(theirs) and (ours == theirs) is True)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
            return torch.equal(ours, theirs)
        ours, theirs = (each.detach().to(torch.promote_types(each.dtype, torch.float32)) for each in (ours, theirs))
        scale = float(ours.abs().nan_to_num(posinf=0).max())
        return torch.allclose(ours, theirs, rtol=0, atol=self._tolerance * scale, equal_nan=True)


def _tolerance_for(call: ModelCall) -> float:
    """Of a result's largest value. Kernels round otherwise for another number of rows, and a GPU's may use TF32."""
    tensors = [each for each in (*call.tensors, *call.leaves.values()) if isinstance(each, torch.Tensor)]
    narrowest = min((each.dtype.itemsize for each in tensors if each.is_floating_point()), default=4)
    if narrowest < 4 or any(map(torch.is_autocast_enabled, {each.device.type for each in tensors})):
        return 5e-2
    if narrowest == 4:
        return 1e-4 if all(each.is_cpu for each in tensors) else 3e-3
    return 1e-10


def _copied(nest: Any) -> Any:
    tensors = {path: leaf for path, leaf in nests.leaves(nest).items() if isinstance(leaf, torch.Tensor)}
    return nests.replaced(nest, {path: leaf.detach().clone() for path, leaf in tensors.items()})
