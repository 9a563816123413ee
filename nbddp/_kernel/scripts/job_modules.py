"""The modules that a job imports: the user's own with their text, and installed ones with their versions."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from nbddp._kernel.capture import module_sources, user_modules
from nbddp._sync import source_scan
from nbddp._transfer.state.glance import attributes

_MOST_FILES = 5000


class Modules(NamedTuple):
    files: dict[str, str]  # of the user's, by module
    installed: set[str]  # the top-level names of the others, without the standard library


def imported_by(modules: Iterable[str], files_of: Callable[[str], dict[str, str]]) -> Modules:
    """These, and what the user's among them import in turn. `files_of` lists a package of the user's."""
    found = Modules({}, set())
    pending = list(dict.fromkeys(each.partition(":")[0].partition(".")[0] for each in modules))
    for package in pending:
        if own := files_of(package):
            found.files.update(own)
            imports = {name for file in own.values() for name in source_scan.packages_imported(text_of(file))}
            pending += sorted(imports.difference(pending))
        elif package and package not in sys.stdlib_module_names and package != "__main__":
            found.installed.add(package)
        if len(found.files) > _MOST_FILES:
            raise ValueError(f"The job imports over {_MOST_FILES:,} of your own modules. Install the large packages.")
    return found


def files_in_use(package: str) -> dict[str, str]:
    """Those that the kernel has imported. For a package that only the job imports, those on disk."""
    if package not in sys.modules:
        return files_on_disk(package) if package not in sys.stdlib_module_names else {}
    return {name: file for name, file in user_modules.files().items() if name.partition(".")[0] == package}


def files_on_disk(package: str) -> dict[str, str]:
    imported = {name: file for name, file in user_modules.files().items() if name.partition(".")[0] == package}
    return {**(dict(module_sources.files_of(package)) if package.isidentifier() else {}), **imported}


def text_of(file: str) -> bytes:
    """As it is on disk, which is what ranks import. A namespace package has none."""
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return _read(file, status.st_mtime_ns, status.st_size)
    return b""


@functools.lru_cache(_MOST_FILES)
def _read(file: str, *_: int) -> bytes:
    return Path(file).read_bytes()


def version_of(package: str) -> str | None:
    """That of the code which is running, if it tells."""
    if isinstance(version := attributes(sys.modules.get(package)).get("__version__"), str):
        return str(version)
    return _installed_version(package)


@functools.cache
def _installed_version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    return None


def requirements(packages: Iterable[str]) -> list[str]:
    """As in `torch==2.6.0`, without a build such as `+cu124`, which only torch's own index has."""
    _installed_version.cache_clear()
    projects, pins = functools.cache(importlib.metadata.packages_distributions), {}  # which takes a second
    for package in packages:
        is_its_name = _installed_version(package) is not None and _installed_version(package) == version_of(package)
        for project in [package] if is_its_name else projects().get(package, [package]):
            if (version := _installed_version(project) or version_of(package)) is not None:
                pins[project.lower()] = f"{project}=={version.partition('+')[0]}"
    return [pins[name] for name in sorted(pins)]
