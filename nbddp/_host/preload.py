"""What the host imports ahead of the ranks, and when those imports no longer fit the notebook."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NoReturn

from nbddp._host import forking

# DDP and the optimizers import these on first use, which would cost each rank a second.
_ALWAYS = (
    "torch",
    "torch._dynamo",
    "torch.distributed.algorithms.join",
    "nbddp._rank.main",
    "nbddp._rank.rehearsal",
    "nbddp._training",
)

# Libraries that keep no state of the importing process. Even these are tried in a child first, since
# what they import depends on what else is installed.
_CANDIDATES = (
    *("IPython", "PIL", "accelerate", "diffusers", "einops", "huggingface_hub", "ipywidgets", "matplotlib", "numpy"),
    *("pandas", "peft", "safetensors", "scipy", "seaborn", "sklearn", "sympy", "timm", "tokenizers", "torch"),
    *("torchaudio", "torchmetrics", "torchvision", "tqdm", "transformers"),
)

# Set per rank after the fork. A library that reads one during its import cannot be preloaded.
_PER_RANK = frozenset(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])

# Read by C code or by the interpreter as it starts, where `_noting_reads` cannot see it.
_READ_EARLY = (
    *("ATEN_", "DNNL_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_"),
    *("PYTHON", "PYTORCH_", "TORCH", "TQDM_", "NBDDP_START_METHOD"),
)
_READ_LATE = (
    *("CUDA_VISIBLE_DEVICES", "MPLBACKEND", "TORCH_HOME", "TORCH_NCCL_", "TORCHELASTIC_", *_PER_RANK),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),  # scikit-learn sets these in the kernel
)


class Imports:
    def __init__(self) -> None:
        self.approved: list[str] = []
        self._first_env = dict(os.environ)
        self._read: set[str] = set()
        self._tried: set[str] = set()
        self._waiting: list[str] = []
        self._trial: tuple[int, IO[str]] | None = None

    def warm_up(self) -> None:
        if not forking.uses_exec():
            self._load(_ALWAYS)

    def are_stale(self, env: dict[str, str]) -> bool:
        for name in env.keys() | self._first_env.keys():
            # An import may have set it here, as the same import did in the kernel.
            changed = env.get(name) not in (self._first_env.get(name), os.environ.get(name))
            if changed and (name in self._read or name.startswith(_READ_EARLY)) and not name.startswith(_READ_LATE):
                return True
        return False

    def vet(self, modules: list[str]) -> None:
        """Try these in a child. `approved` then lists the harmless ones."""
        self._waiting += [
            name
            for name in modules
            if name.partition(".")[0] in _CANDIDATES and name not in sys.modules and name not in self._tried
        ]
        self._tried.update(self._waiting)
        if self._waiting and self._trial is None and not forking.uses_exec():
            verdicts = tempfile.TemporaryFile("w+", buffering=1)  # noqa: SIM115
            pid = forking.fork_child()
            if pid == 0:
                _try_imports([*self.approved, *self._waiting], verdicts)
            self._trial, self._waiting = (pid, verdicts), []

    def child_ended(self, pid: int) -> None:
        if self._trial is not None and pid == self._trial[0]:
            with self._trial[1] as verdicts:
                verdicts.seek(0)
                self.approved = verdicts.read().split()
            self._trial = None
            self.vet([])

    def load_approved(self) -> None:
        modules, self.approved = self.approved, []
        with contextlib.suppress(Exception):  # a rank that needs the module will report the error
            self._load(modules)

    def cancel(self) -> None:
        if self._trial is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._trial[0], signal.SIGKILL)

    def _load(self, modules: Iterable[str]) -> None:
        with _noting_reads(self._read):
            for name in modules:
                importlib.import_module(name)
        # Ranks then neither scan these objects nor, by scanning, copy their pages.
        gc.freeze()


def _try_imports(modules: list[str], verdicts: IO[str]) -> NoReturn:
    """Write down the modules that import, library by library, up to the first library that does harm."""
    try:
        os.nice(10)
        read: set[str] = set()
        threads, harmless = _thread_count(), []
        for library in dict.fromkeys(name.partition(".")[0] for name in modules):
            for name in (name for name in modules if name.partition(".")[0] == library):
                with _noting_reads(read), contextlib.suppress(Exception):
                    importlib.import_module(name)
                    harmless.append(name)
            if _thread_count() > threads or read & _PER_RANK or _driver_started():
                break
            print(*harmless, file=verdicts)
            harmless.clear()
    finally:
        os._exit(0)


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _driver_started() -> bool:
    # torch.cuda.is_initialized() stays False after torch.cuda.is_available() has started the driver.
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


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
