"""What the fork server imports ahead of the ranks, and when those imports no longer fit the notebook."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbddp._compat import debug_log
from nbddp._compat.debug_log import log
from nbddp._devices import nccl, nvidia
from nbddp._forkserver import forking
from nbddp._protocol.start_method import uses_exec

# DDP and the optimizers import these on first use, which would cost each rank a second.
_ALWAYS = (
    "torch",
    "torch._dynamo",
    "torch.distributed.algorithms.join",
    "nbddp._rank.main",
    "nbddp._rank.rehearsal",
    "nbddp._training",
)

# Set per rank after the fork. A library that reads one during its import cannot be preloaded.
_PER_RANK = frozenset(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])

# Read by C code or by the interpreter as it starts, where `_noting_reads` cannot see it.
_READ_EARLY = (
    *("ATEN_", "DNNL_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_"),
    *("PYTHON", "PYTORCH_", "TORCH", "TQDM_", "NBDDP_START_METHOD", debug_log.VARIABLE),
)
_READ_LATE = (
    *("MPLBACKEND", "TORCH_HOME", "TORCHELASTIC_", *nccl.READ_AFTER_FORK, *_PER_RANK),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),  # scikit-learn sets these in the kernel
)
_ARROW_ALLOCATOR = "JE_ARROW_MALLOC_CONF"


class Imports:
    def __init__(self) -> None:
        self.wanted: list[str] = []  # as in `messages.Preload`
        self._first_env = dict(os.environ)
        self._read: set[str] = set()

    def warm_up(self) -> None:
        if not uses_exec():
            self._load(_ALWAYS)
            importlib.import_module("nbddp._rank.main")  # raises if it has just failed

    def want(self, modules: list[str]) -> None:
        if not uses_exec():
            self.wanted += [each for each in modules if not _is_loaded(each)]

    def follow(self, env: dict[str, str]) -> bool:
        """Take on the notebook's environment, for later imports. False if earlier ones read what has changed."""
        changed = [
            name
            for name in env.keys() | self._first_env.keys()
            # An import may have set it here, as the same import did in the kernel.
            if env.get(name) not in (self._first_env.get(name), os.environ.get(name))
            and not name.startswith(_READ_LATE)
        ]
        if any(name in self._read or name.startswith(_READ_EARLY) for name in changed):
            log.debug("stale, since these changed: %s", ", ".join(changed))
            return False
        for name in changed:
            if name in env:
                os.environ[name] = self._first_env[name] = env[name]
            else:
                del os.environ[name], self._first_env[name]
        return True

    def load_wanted(self, announce: Callable[[str | None], None]) -> bool:
        """Library by library. False means that the last one announced has made this process unfit to fork."""
        libraries: dict[str, list[str]] = {}
        for each in self.wanted:
            libraries.setdefault(re.split("[.:]", each)[0], []).append(each)
        self.wanted = []
        for library, modules in libraries.items():
            log.debug("preloading %s", library)
            announce(library)
            threads = _thread_count()
            read = self._load(modules)
            if _thread_count() > threads or read & _PER_RANK or nvidia.driver_started():
                log.debug("%s has started a thread or the driver, or read a rank's variable", library)
                return False
        announce(None)
        return True

    def _load(self, modules: Iterable[str]) -> set[str]:
        """Gives the environment variables that the imports read."""
        read: set[str] = set()
        with _without_arrows_thread(), _noting_reads(read), forking.importing_for_good():
            for module, _, name in (each.partition(":") for each in modules):
                with contextlib.suppress(ImportError):  # a rank that needs it will report the error
                    __import__(module, fromlist=[name] if name else [])
        self._read |= read
        return read


def _is_loaded(wanted: str) -> bool:
    module, _, name = wanted.partition(":")
    return module in sys.modules and (not name or name in vars(sys.modules[module]))


@contextlib.contextmanager
def _without_arrows_thread() -> Iterator[None]:
    """pandas and scikit-learn import pyarrow where it is installed, and its allocator would start a thread."""
    given = os.environ.get(_ARROW_ALLOCATOR)
    os.environ.setdefault(_ARROW_ALLOCATOR, "background_thread:false")
    try:
        yield
    finally:
        if given is None:
            os.environ.pop(_ARROW_ALLOCATOR, None)


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """Collect the names of the environment variables that Python code looks up."""
    environ: Any = type(os.environ)
    look_up = environ.__getitem__

    def noting(self: Any, name: str) -> Any:
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # not a copy of them all
            names.add(name)
        return look_up(self, name)

    environ.__getitem__ = noting
    try:
        yield
    finally:
        environ.__getitem__ = look_up
