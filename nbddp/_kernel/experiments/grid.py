"""A sweep's trials: checked, spelled out, and given the keys by which a resume knows them."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import pickle
import sys
import types
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash

from nbddp._kernel import arguments
from nbddp._run.run_table import brief

_MOST = 100_000
_FORMS = 'a dict of lists, such as {"lr": [0.1, 0.01]}, a list of dicts, or an Optuna study'


def is_study(trials: Any) -> bool:
    return isinstance(trials, getattr(sys.modules.get("optuna"), "Study", ()))


def spelled_out(fn: Any, trials: Any, most: int | None) -> list[dict[str, Any]]:
    if isinstance(trials, Mapping):
        for name, values in trials.items():
            if isinstance(values, (str, bytes, Mapping, set, frozenset)) or not isinstance(values, Iterable):
                raise TypeError(f"trials[{name!r}] must be a list of the values to try. For one, put it in [ ].")
        columns = [list(values) for values in trials.values()]
        if min(most or math.inf, math.prod(map(len, columns))) > _MOST:
            raise ValueError(f"That is over {_MOST:,} trials. Give fewer values, n_trials, or an Optuna study.")
        rows = itertools.islice(itertools.product(*columns), most if columns else 0)
        found = [dict(zip(trials, row, strict=True)) for row in rows]
    elif isinstance(trials, Iterable) and not isinstance(trials, (str, bytes)):
        found = list(itertools.islice(trials, most))
    else:
        raise TypeError(f"trials must be {_FORMS}, not {type(trials).__name__}.")
    if not all(isinstance(each, Mapping) and all(isinstance(name, str) for name in each) for each in found):
        raise TypeError(f"trials must be {_FORMS}. Each trial's values go by the names of the function's arguments.")
    if not found:
        raise ValueError(f"There is nothing to try. trials must be {_FORMS}, and none of them empty.")
    for each in {tuple(each): each for each in found}.values():
        arguments.check_call(fn, (), each, launcher="sweep")
    return list(map(dict, found))


def for_json(value: Any) -> Any:
    """A plain value as it is, and any other as a short text."""
    value = value.item() if type(value).__module__ == "numpy" and not getattr(value, "shape", 1) else value
    if type(value) in (list, tuple) and len(value) <= 20:
        return list(map(for_json, value))
    return value if type(value) in (bool, int, float, str, type(None)) else brief(value)


def keys(trials: list[dict[str, Any]]) -> list[str]:
    """The same in another kernel. A value that cannot be told from its content matches nothing."""
    seen: Counter[str] = Counter()
    known: dict[int, str] = {}
    found = []
    for trial in trials:
        parts = (
            f"{name}={known.get(id(each)) or known.setdefault(id(each), _digest(each))}"
            for name, each in sorted(trial.items())
        )
        seen[key := xxhash.xxh3_64_hexdigest(",".join(parts).encode())] += 1
        found.append(f"{key}-{seen[key]}")
    return found


def _digest(value: Any) -> str:
    digest = xxhash.xxh3_64()
    with contextlib.suppress(Exception):
        pickler = _Content(types.SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        pickler.fast = True  # equal values are then equal bytes, whichever of their parts are one object
        pickler.dump(value.item() if type(value).__module__ == "numpy" and not getattr(value, "shape", 1) else value)
        return digest.hexdigest()
    return uuid.uuid4().hex


class _Content(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            flat = obj.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return tuple, ((str(obj.dtype), tuple(obj.shape), xxhash.xxh3_64_hexdigest(flat.numpy().data)),)
        if inspect.isfunction(obj) and "<" in obj.__qualname__:  # a lambda or a closure has no name of its own
            cells = [each.cell_contents for each in obj.__closure__ or ()]
            return tuple, ((obj.__code__, obj.__defaults__, cells),)
        if isinstance(obj, types.CodeType):
            return tuple, ((obj.co_code, obj.co_consts, obj.co_names),)
        return NotImplemented
