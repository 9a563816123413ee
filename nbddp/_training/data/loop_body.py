"""What the user's loop over a loader does: read from its code before the first batch, and observed afterwards."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from nbddp._compat import internals, library_files, user_code
from nbddp._rank import context
from nbddp._rank.distributed import tensor_collectives

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_GATHERS = ("gather", "all_gather", "all_gather_object", "all_gather_into_tensor", "gather_object")
_GATHER = "<gather>"  # stands for a collective of those names, as opposed to `Tensor.gather`
_WITHOUT_GRADIENTS = frozenset(["no_grad", "inference_mode"])
_MAY_TRAIN = re.compile(r"backward|^step$|_step$|^(train|fit|learn|optimize)|^enable_grad$|^<yield>$")
_DEPTH = 4  # of calls

_backward_passes = 0


def mentions(name: str) -> bool:
    """Whether the user's code that is running has this name or attribute in it."""
    return any(name in frame.f_code.co_names for frame in user_code.frames())


def gathers() -> bool:
    """Whether the body of the `for` that is asking for a batch has a gather."""
    return _GATHER in _words_of_the_body()


def only_evaluates() -> bool:
    """Whether gradients are off, or that body turns them off and has nothing that may train."""
    if not torch.is_grad_enabled():
        return True
    words = _words_of_the_body()
    return not _WITHOUT_GRADIENTS.isdisjoint(words) and not any(map(_MAY_TRAIN.search, words))


def _words_of_the_body() -> set[str]:
    """The attributes and the library functions that it uses, itself or in the user's functions."""
    words, seen = set[str](), set[types.CodeType]()
    for frame in user_code.frames():
        if body := _body_at(frame.f_code, frame.f_lasti):
            words.update(_words_in(body, {**frame.f_globals, **frame.f_locals}, seen, _DEPTH))
    return words


@functools.lru_cache(64)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _body_at(code: types.CodeType, offset: int) -> list[dis.Instruction]:
    """Empty unless a `for` asks for its next item there."""
    now = [each for each in _instructions(code) if each.offset <= offset][-1]
    if now.opname != "FOR_ITER":
        return []
    return [each for each in _instructions(code) if now.offset < each.offset < now.argval]


def _words_in(
    instructions: Iterable[dis.Instruction], names: Mapping[str, Any], seen: set[types.CodeType], depth: int
) -> Iterator[str]:
    value = owner = None
    for each in instructions:
        if each.opname.startswith(_LOADS):
            owner, value = None, names.get(each.argval[-1] if isinstance(each.argval, tuple) else each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            owner, value = value, inspect.getattr_static(value, each.argval, None)
            is_ours = type(owner) is types.ModuleType and owner.__name__ == "nbddp"  # whose names are found lazily
            if type(value) is not types.FunctionType:
                yield _GATHER if is_ours and each.argval in _GATHERS else each.argval
        elif each.opname != "EXTENDED_ARG":
            owner, value = None, each.argval if isinstance(each.argval, types.CodeType) else None
            if each.opname == "YIELD_VALUE":  # the batch may go to any code
                yield "<yield>"
        if type(value) is types.CodeType:  # a comprehension, or a lambda
            yield from _words_in(_instructions(value), names, seen, depth)
        elif type(value) is types.FunctionType:
            yield from _words_of(value, owner, seen, depth)
        elif type(value) is type and value.__name__ in _WITHOUT_GRADIENTS:
            yield value.__name__


def _words_of(function: Any, owner: Any, seen: set[types.CodeType], depth: int) -> Iterator[str]:
    if hasattr(function, "__wrapped__"):
        # torch's decorators keep a bound method of their context manager.
        yield from (type(each.__self__).__name__ for each in _closure(function).values() if inspect.ismethod(each))
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or (body := function.__code__) in seen:
        return
    seen.add(body)
    if library_files.is_library(body.co_filename) or not depth:
        yield _GATHER if function.__name__ in _GATHERS else function.__name__
        return
    inner = {**function.__globals__, **_closure(function)}
    if owner is not None and body.co_argcount and not isinstance(owner, types.ModuleType):
        inner[body.co_varnames[0]] = owner
    yield from _words_in(_instructions(body), inner, seen, depth - 1)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


class Observed:
    """What has happened in this process since a pass began."""

    def __init__(self) -> None:
        _notice_next_backward()
        self._training, self._graph = _training_count(), _graph_count()
        self.collectives_before = tensor_collectives.count()

    @property
    def has_trained(self) -> bool:
        return _training_count() != self._training

    @property
    def has_run_a_model(self) -> bool:
        """With gradients on."""
        return _graph_count() != self._graph

    @property
    def has_collectives(self) -> bool:
        return tensor_collectives.count() != self.collectives_before


def _training_count() -> int:
    return _backward_passes + (0 if context.current is None else context.current.steps)


def _graph_count() -> int:
    count: int = internals.find(torch, "_C._autograd._get_sequence_nr", int)()
    return count


def _notice_next_backward() -> None:
    """torch has no hook for any backward pass. This patch takes itself away, so the later steps pay nothing."""
    backward = torch.autograd.backward
    if hasattr(backward, "_nbddp_once"):
        return

    @functools.wraps(backward)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        global _backward_passes
        _backward_passes += 1
        if torch.autograd.backward is patched:
            torch.autograd.backward = backward
        return backward(*args, **kwargs)

    patched: Any = torch.compiler.disable(noticed, recursive=False) if "torch._dynamo" in sys.modules else noticed
    patched._nbddp_once = True
    torch.autograd.backward = patched
