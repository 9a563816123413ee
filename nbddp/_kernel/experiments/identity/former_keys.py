"""The keys of trials in a folder that does not record their code, as nbddp 0.1.0 first wrote them."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import types
import uuid
from collections import Counter
from typing import Any

import torch
import xxhash

from nbddp._transfer.state import code


def keys(trials: list[dict[str, Any]]) -> list[str]:
    """A value that such a key cannot tell from another matches nothing."""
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
        pickler = _Content(types.SimpleNamespace(write=digest.update), 5)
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
            reads = code.globals_read(obj).values() if code.library_of(obj) is None else ()
            if obj.__kwdefaults__ or not all(callable(each) or inspect.ismodule(each) for each in reads):
                raise pickle.PicklingError("the key leaves out what it depends on")
            cells = [each.cell_contents for each in obj.__closure__ or ()]
            return tuple, ((obj.__code__, obj.__defaults__, cells),)
        if isinstance(obj, types.CodeType):
            return tuple, ((obj.co_code, obj.co_consts, obj.co_names),)
        return NotImplemented
