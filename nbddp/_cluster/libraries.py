"""Which of a job's imports the fork server should make, so that no rank has to."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterable

from nbddp._compat import library_files

# They keep no state of the importing process. The server still checks, as their imports depend on what is installed.
_KNOWN = frozenset(
    [
        *("IPython", "PIL", "accelerate", "diffusers", "einops", "huggingface_hub", "ipywidgets", "matplotlib"),
        *("numpy", "pandas", "peft", "safetensors", "scipy", "seaborn", "sklearn", "sympy", "timm", "tokenizers"),
        *("torch", "torchaudio", "torchmetrics", "torchvision", "tqdm", "transformers", "datasets"),
    ]
)

unfit: set[str] = set()  # a fork server did not survive importing these


def to_preload(modules: Iterable[str]) -> list[str]:
    """`modules` are as in `messages.Preload`."""
    libraries = {module: _library_of(module) for module in modules}
    fit = set(filter(_is_installed, _KNOWN.intersection(libraries.values()) - unfit))
    return [module for module, library in libraries.items() if library in fit]


def is_basic(module: str) -> bool:
    """Every fork server has the bulk of its library."""
    return _library_of(module) in ("numpy", "torch", "tqdm")


def is_known(module: str) -> bool:
    """Importing it changes no other library."""
    return module.partition(".")[0] in _KNOWN


def _library_of(module: str) -> str:
    return re.split("[.:]", module)[0]


def _is_installed(library: str) -> bool:
    """As opposed to a module of the user's with the same name, or a checkout that is being edited."""
    with contextlib.suppress(ValueError):  # it has no spec
        spec = importlib.util.find_spec(library)
        return spec is not None and spec.origin is not None and library_files.is_library(spec.origin)
    return False
