"""Checks that a launch's function can be called with its arguments."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

# As accelerate, torch.multiprocessing and torchrun call them.
_ELSEWHERE = {"function": "fn", **dict.fromkeys(["num_processes", "world_size", "nproc_per_node", "gpus"], "nprocs")}
_GIVEN = {"sweep": "trials", "parallel_map": "items"}
_UNNEEDED = ("use_port", "master_addr", "master_port", "start_method", "daemon", "join")


def name_of(fn: Any) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def check_keywords(launcher: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name in known:
            continue
        if name in _UNNEEDED:
            advice = "It is not needed, so leave it out."
        elif meant := _ELSEWHERE.get(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.8)), None):
            advice = f"Did you mean {meant}?"
        elif launcher in _GIVEN:
            advice = f"To pass it to your function, give functools.partial(fn, {name}=...)."
        else:
            advice = f"To pass it to your function, write kwargs={{{name!r}: ...}}."
        raise TypeError(f"{launcher} has no option {name!r}. {advice}")


def check_call(fn: Any, args: Any, kwargs: Any, *, launcher: str) -> dict[str, Any]:
    """Raise unless `fn` can be called with these. Returns the function and its arguments by name."""
    pass_rank = launcher == "spawn"
    if not callable(fn) or isinstance(fn, nn.Module):
        raise TypeError(
            f"{launcher} needs a function, but got {'None' if fn is None else 'a ' + type(fn).__name__}. Pass the "
            f"function itself, not its result: {launcher}(train, {_GIVEN.get(launcher, 'args=(5,)')}), "
            f"not {launcher}(train(5))."
        )
    name = name_of(fn)
    if not isinstance(args, (tuple, list)):
        shown = repr(args) if isinstance(args, (int, float, str)) else "value"
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument, write args=({shown},).")
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError(f"kwargs must be a dict from argument names to values, not {type(kwargs).__name__}.")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name} uses `yield` or `async`, so calling it would run nothing. Pass a plain function.")
    try:
        # A decorator may supply arguments of its own, so the outermost signature is the one that counts.
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return {name: fn, f"{name} -> args": args, f"{name} -> kwargs": kwargs}
    try:
        bound = signature.bind(*([0] if pass_rank else []), *args, **kwargs)
    except TypeError as error:
        hint = "spawn passes the rank first, then args." if pass_rank else "Check args= and kwargs=."
        if launcher in _GIVEN:
            hint = "A trial's values come as keywords, and a study's trial or a map's item as the one argument."
        elif not pass_rank and next(iter(signature.parameters), "").endswith("rank"):
            hint = "For a function that takes the rank first, use nbddp.spawn."
        raise TypeError(
            f"The arguments do not fit {name}({', '.join(signature.parameters)}): {error}. {hint}"
        ) from None
    return {name: fn, **{f"{name} -> {parameter}": value for parameter, value in bound.arguments.items()}}
