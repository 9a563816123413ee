"""Tells installed code from the user's own."""

from __future__ import annotations

import functools
import glob
import os
import pathlib
import re
import site
import sysconfig

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Not on first use, which may be in an import finder: sysconfig imports its own data, and cannot answer meanwhile.
_PYTHONS = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
_FOLDERS = tuple(
    {os.path.realpath(each) + os.sep for each in (*_PYTHONS, *site.getsitepackages(), site.getusersitepackages())}
)
# The ranks' stacks name files of other machines too: nbddp's code as it was sent there, and that Python's own library.
_SENT = re.compile(r"/code-[0-9a-f]{16}/nbddp/")
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/")


def is_nbddps(path: str) -> bool:
    return path.startswith(PACKAGE) or _SENT.search(path) is not None


@functools.cache
def is_library(path: str) -> bool:
    """Installed code, as opposed to the user's own."""
    if path.startswith(_FOLDERS) or is_nbddps(path) or _STANDARD.search(path):
        return True
    real = os.path.realpath(path)
    installed = f"{os.sep}site-packages{os.sep}" in real or f"{os.sep}dist-packages{os.sep}" in real
    return installed or real.startswith(_FOLDERS) or _has_dist_info(pathlib.Path(real))


def _has_dist_info(file: pathlib.Path) -> bool:
    """As after `pip install --target`, into a folder that may hold the user's own modules too."""
    if file.suffix != ".py" or not file.exists():  # a cell has no file
        return False
    top = file
    while (top.parent / "__init__.py").exists() and top.parent != top:
        top = top.parent
    if any(top.parent.glob(f"{glob.escape(top.stem)}-*.dist-info")):
        return True
    # The project may have another name, as PIL's has, and the package may lie in namespaces, as google.protobuf does.
    records = ((folder, each) for folder in top.parents[:3] for each in folder.glob("*.dist-info/RECORD"))
    return any(file.relative_to(folder).as_posix() in _recorded_in(record) for folder, record in records)


@functools.cache
def _recorded_in(record: pathlib.Path) -> frozenset[str]:
    """The sources that pip has installed."""
    try:
        lines = record.read_text(errors="replace").splitlines()
    except OSError:
        return frozenset()
    return frozenset(line.partition(",")[0] for line in lines if ".py," in line)
