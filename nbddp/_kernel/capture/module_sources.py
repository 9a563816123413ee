"""The text of the user's own modules, for ranks that cannot read the notebook's disk."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.machinery
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nbddp._compat import library_files
from nbddp._kernel.capture import history, user_modules
from nbddp._protocol.messages import UserModule
from nbddp._sync import source_scan

_MOST_FILES = 5000


def with_sources() -> dict[str, UserModule]:
    """Those that the kernel has imported, the rest of their packages, and those that any of this code would import."""
    imported = user_modules.describe()
    files = {name: module.file for name, module in imported.items()}
    texts: list[str | bytes] = [*history.cells()]
    found: dict[str, UserModule] = {}
    seen: set[str] = set()
    wanted = {name.partition(".")[0] for name in imported}
    while files or texts or wanted:
        wanted.update(name for text in texts for name in source_scan.packages_imported(text))
        files.update(each for name in sorted(wanted - seen) for each in files_of(name) if each[0] not in files)
        seen, wanted, texts = seen | wanted, set(), []
        for name in files.keys() - found.keys():
            source = Path(files[name]).read_bytes() if os.path.exists(files[name]) else b""  # a namespace package
            found[name] = dataclasses.replace(imported.get(name) or UserModule(files[name], {}), source=source)
            texts.append(source)
        files = {}
        if len(found) > _MOST_FILES:
            raise ValueError(
                f"Over {_MOST_FILES:,} of your own modules would be sent. Install the large packages on the nodes."
            )
    return found


def files_of(name: str) -> Iterator[tuple[str, str]]:
    """Each module of a top-level package that is the user's own, with its file."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules:
        with contextlib.suppress(ValueError):
            spec = importlib.machinery.PathFinder.find_spec(name)
    if spec is None or name in ("__main__", "torch"):
        return
    if spec.submodule_search_locations is None and str(spec.origin).endswith(".py"):
        yield from [] if library_files.is_library(str(spec.origin)) else [(name, os.path.abspath(str(spec.origin)))]
    for root in spec.submodule_search_locations or ():
        if not library_files.is_library(os.path.join(root, "__init__.py")):
            yield from _package(name, Path(root).absolute())


def _package(name: str, folder: Path) -> Iterator[tuple[str, str]]:
    """A folder with no Python file in it is data, and is not entered further."""
    modules = [path for path in folder.glob("*.py") if path.stem.isidentifier()]
    inner = [path for path in folder.iterdir() if path.name.isidentifier() and path.is_dir() and any(path.glob("*.py"))]
    if modules or inner:
        yield name, str(folder / "__init__.py")
    yield from ((f"{name}.{path.stem}", str(path)) for path in modules if path.stem != "__init__")
    for path in inner:
        yield from _package(f"{name}.{path.name}", path)
