"""The time, and the seeds that come from the system, are rank 0's on all ranks."""

from __future__ import annotations

import ctypes
import datetime
import functools
import gc
import os
import random
import sys
import time
import timeit
import types
import uuid
from collections import Counter
from typing import Any

import torch

from nbddp._compat import library_files, user_code
from nbddp._rank import imports
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.stand_ins import StandIns

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_CALENDARS = ("strftime", "localtime", "gmtime", "ctime", "asctime")


def install(stand_ins: StandIns, secret: bytes) -> None:
    """`secret` is random, and the same on all ranks."""
    for name in (*_CLOCKS, *(f"{each}_ns" for each in _CLOCKS), *_CALENDARS):
        stand_ins.function(time, name, _as_on_rank_0)
    for module, name in ((timeit, "default_timer"), (uuid, "uuid4"), (uuid, "uuid1"), (os, "urandom")):
        stand_ins.function(module, name, _as_on_rank_0)
    for name in ("now", "utcnow", "today"):
        _patch_datetime(stand_ins, name)
    _patch_seeds(stand_ins, secret)


def _is_called_by_the_program() -> bool:
    """A library's own look at the clock, as a bar's, steers nothing that the ranks share."""
    if mirroring.of_the_program() is None:
        return False
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")) == "random" or module.startswith("nbddp._rank.auto"):
        frame = frame.f_back
    return not library_files.is_library(name := frame.f_code.co_filename) and not name.startswith("<frozen")


def _as_on_rank_0(original: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(*args, **kwargs)
    if mirroring.current is None or not _is_called_by_the_program():
        return own
    with mirroring.current.privately():
        everyones = mirroring.current.roll_call(original.__name__, own)
    return own if everyones is None else everyones[0]


def _patch_datetime(stand_ins: StandIns, name: str) -> None:
    """The class is written in C and refuses `setattr`. Another in its place would break `isinstance` and pickle."""
    (attributes,) = gc.get_referents(vars(datetime.datetime))
    original, is_own = getattr(datetime.datetime, name), name in attributes
    before = attributes.get(name) or vars(datetime.date)[name]

    def shared(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _as_on_rank_0(original if cls is datetime.datetime else before.__get__(None, cls), *args, **kwargs)

    def put(value: Any) -> None:
        attributes[name] = value
        if value is before and not is_own:
            del attributes[name]
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))

    put(classmethod(shared))
    stand_ins.callback(put, before)


def _patch_seeds(stand_ins: StandIns, secret: bytes) -> None:
    counts: Counter[Any] = Counter()

    def next_seed() -> int:
        file, line = user_code.line() or ("", 0)
        counts[place := (os.path.basename(file), line)] += 1
        return mirroring.digest((secret, place, counts[place]))

    def seed_python(original: Any, generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        return seed_globally(functools.partial(original, generator), a, *args, **kwargs)

    def seed_globally(original: Any, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(next_seed() if a is None and _is_called_by_the_program() else a, *args, **kwargs)

    def seed_torch(original: Any) -> Any:
        if mirroring.of_the_program() is None:
            return original()
        torch.manual_seed(seed := next_seed())
        return seed

    def bits(original: Any, count: int) -> Any:
        return original(count) if mirroring.of_the_program() is None else random.Random(next_seed()).getrandbits(count)

    def patch_numpy(module: types.ModuleType) -> None:
        stand_ins.function(module, "randbits", bits)

    stand_ins.method(random.Random, "seed", seed_python)
    stand_ins.function(random, "seed", seed_globally)
    stand_ins.function(torch, "seed", seed_torch)
    imports.after_import("numpy.random.bit_generator", patch_numpy)
