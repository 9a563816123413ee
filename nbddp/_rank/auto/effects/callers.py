"""Tells the program's own use of files from a library's."""

from __future__ import annotations

import os
import re
import sys
import types
from typing import Any

from nbddp._compat import library_files
from nbddp._rank.auto import mirroring

# A call is the program's if it comes through these alone, or through a function that is named for saving. Other
# libraries' are those of caches, which each rank may fill at another time.
_FILE_LIBRARIES = frozenset(
    [
        *("bz2", "codecs", "contextlib", "genericpath", "glob", "gzip", "logging", "lzma", "os", "pathlib"),
        *("posixpath", "shutil", "tarfile", "urllib", "zipfile"),
        *("PIL", "imageio", "joblib", "matplotlib", "numpy", "pandas", "scipy", "torchvision"),
    ]
)
_NEVER_FOR_THE_PROGRAM = ("nbddp", "importlib", "_frozen_importlib", "tempfile")
_SAVES = re.compile(r"(^|_)(save|dump|export)|^(to|write)_")


def is_the_program() -> bool:
    if mirroring.of_the_program() is None:
        return False
    frame: types.FrameType | None = sys._getframe(1)
    packages, outermost = set(), ""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nbddp._rank.auto"):
        frame = frame.f_back
    while frame is not None and ("<frozen" in (name := frame.f_code.co_filename) or library_files.is_library(name)):
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _NEVER_FOR_THE_PROGRAM:
            return False
        packages.add(package)
        outermost, frame = frame.f_code.co_name, frame.f_back
    return frame is not None and (packages <= _FILE_LIBRARIES or bool(_SAVES.search(outermost)))


def paths_in(*arguments: Any) -> list[str]:
    """Those of a call's arguments that could be paths, made absolute."""
    return [os.path.abspath(os.fsdecode(each)) for each in arguments if isinstance(each, (str, bytes, os.PathLike))]
