"""Tells what the program does to files, itself or through a library, from what a cache does for each rank."""

from __future__ import annotations

import os
import re
import sys
import types
from typing import Any, NamedTuple

from nbddp._compat import library_files
from nbddp._rank.auto import mirroring

_NEVER_FOR_THE_PROGRAM = ("nbddp", "importlib", "_frozen_importlib", "tempfile")
# These keep caches that are made for several processes, or act on rank 0 alone. Only what they save is the program's.
_SELF_RELIANT = frozenset(
    ["datasets", "huggingface_hub", "numba", "tensorboard", "tensorboardX", "torch", "triton", "wandb"]
)
_SAVES = re.compile(r"(^|_)(save|dump|export)|^(to|write)_")


class _Way(NamedTuple):
    """The libraries between the program's line and this call."""

    packages: set[str]
    first_function: str


def is_the_program() -> bool:
    """Whether a use of a file is part of the one program, and so is to happen once."""
    way = _way_here()
    return way is not None and (way.packages.isdisjoint(_SELF_RELIANT) or bool(_SAVES.search(way.first_function)))


def is_the_programs_command() -> bool:
    """A library's own commands mostly ask about the machine, and may do so on any rank."""
    way = _way_here()
    return way is not None and (way.packages <= {"subprocess"} or bool(_SAVES.search(way.first_function)))


def paths_in(*arguments: Any) -> list[str]:
    """Those of a call's arguments that could be paths, made absolute."""
    return [os.path.abspath(os.fsdecode(each)) for each in arguments if isinstance(each, (str, bytes, os.PathLike))]


def _way_here() -> _Way | None:
    if mirroring.of_the_program() is None:
        return None
    frame: types.FrameType | None = sys._getframe(1)
    packages, outermost = set(), ""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nbddp._rank.auto"):
        frame = frame.f_back
    while frame is not None and ("<frozen" in (name := frame.f_code.co_filename) or library_files.is_library(name)):
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _NEVER_FOR_THE_PROGRAM:
            return None
        if frame.f_code.co_name != "decorate_context":  # of `@torch.no_grad()`
            packages.add(package)
            outermost = frame.f_code.co_name
        frame = frame.f_back
    return None if frame is None else _Way(packages, outermost)
