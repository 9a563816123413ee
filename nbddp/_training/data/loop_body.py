"""What the user's loop over a loader does: read from its code before the first batch, and observed afterwards."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from nbddp._compat import internals, library_files, user_code
from nbddp._rank import context
from nbddp._rank.distributed import tensor_collectives

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_GATHERS = ("gather", "all_gather", "all_gather_object", "all_gather_into_tensor", "gather_object")
_DEPTH = 4  # of calls

_backward_passes = 0


def mentions(name: str) -> bool:
    """Whether the user's code that is running has this name or attribute in it."""
    return any(name in frame.f_code.co_names for frame in user_code.frames())


def gathers() -> bool:
    """Whether the body of the `for` that is asking for a batch has a gather, itself or in the user's functions."""
    for frame in user_code.frames():
        instructions = list(dis.get_instructions(frame.f_code))
        now = [each for each in instructions if each.offset <= frame.f_lasti][-1]
        if now.opname == "FOR_ITER":
            body = [each for each in instructions if now.offset < each.offset < now.argval]
            if _has_a_gather(body, {**frame.f_globals, **frame.f_locals}, _DEPTH):
                return True
    return False


def _has_a_gather(instructions: Iterable[dis.Instruction], names: Mapping[str, Any], depth: int) -> bool:
    value = owner = None
    for each in instructions:
        if each.opname.startswith(_LOADS):
            owner, value = None, names.get(each.argval[-1] if isinstance(each.argval, tuple) else each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not None:
            owner, value = value, inspect.getattr_static(value, each.argval, None)
        elif each.opname != "EXTENDED_ARG":
            owner, value = None, each.argval if isinstance(each.argval, types.CodeType) else None
        if _leads_to_a_gather(value, owner, names, depth):
            return True
    return False


def _leads_to_a_gather(value: Any, owner: Any, names: Mapping[str, Any], depth: int) -> bool:
    if type(value) is types.CodeType:  # a comprehension, or a lambda
        return _has_a_gather(dis.get_instructions(value), names, depth)
    if type(value) is not types.FunctionType:
        return False
    value = inspect.unwrap(value)
    if not isinstance(value, types.FunctionType):
        return False
    body = value.__code__
    if library_files.is_library(body.co_filename):
        return value.__name__ in _GATHERS
    inner = dict(value.__globals__)
    for name, cell in zip(body.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            inner[name] = cell.cell_contents
    if owner is not None and body.co_argcount and not isinstance(owner, types.ModuleType):
        inner[body.co_varnames[0]] = owner
    return depth > 0 and _has_a_gather(dis.get_instructions(body), inner, depth - 1)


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
