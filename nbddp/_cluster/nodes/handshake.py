"""The kernel's side of starting an agent: it checks the node's Python and torch, and sends nbddp's own code."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import shlex
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import bootstrap, frames
from nbddp._compat import library_files
from nbddp._devices import nvidia

# For `python -c`. It passes through any login shell, and any Python can run it.
BOOT = 'import os;exec(os.fdopen(os.dup(0),"rb",0).readline()[16:])'

_MARKER = b"nbddp-node-has-python "
# By module, the name to install.
_NEEDED = {"cloudpickle": "cloudpickle", "PIL": "pillow", "psutil": "psutil", "tqdm": "tqdm", "xxhash": "xxhash"}
_NEEDED |= nvidia.REQUIREMENT


@functools.cache
def own_code() -> tuple[str, bytes]:
    """A digest of this package's files, and a zip archive of them."""
    package, digest, archive = Path(library_files.PACKAGE), hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.js")]):
            name, content = f"nbddp/{path.relative_to(package).as_posix()}", path.read_bytes()
            zipped.writestr(name, content)
            digest.update(b"%s\0%d\0%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16], archive.getvalue()


def shake(name: str, reader: frames.FrameReader, writing: int, on_answer: Callable[[], object]) -> None:
    """Returns once the agent is starting. Raises StartError if the node is unfit, or EOFError if no Python answers."""
    digest, archive = own_code()
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    source = f"{Path(bootstrap.__file__).read_text()}\nmain({digest!r}, {list(_NEEDED)!r})"
    first_line = (
        "import sys; sys.path[:] = [each for each in sys.path if each]; own = '%d.%d' % sys.version_info[:2]; "
        f"sys.stdout.write('\\n{_MARKER.decode()}%s\\n' % own); sys.stdout.flush(); "
        f"own == {python!r} and eval(compile({source!a}, 'bootstrap.py', 'exec'), dict(__name__='bootstrap'))"
    )
    frames.write(writing, frames.frame(first_line.encode()))
    while not (line := reader.line()).startswith(_MARKER):  # a login's start-up files may print anything
        pass
    on_answer()
    if (theirs := line.removeprefix(_MARKER).decode().strip()) != python:
        raise StartError(
            f"The node {name} has Python {theirs} where the notebook has {python}, and code cannot travel between "
            f"them. Install Python {python} there, with: pip install {' '.join([_torch()[1], *_NEEDED.values()])}"
        )
    facts = json.loads(reader.line())
    _check_libraries(name, facts["python"], facts["torch"], facts["missing"])
    frames.write(writing, frames.frame(b"-" if facts["has_code"] else archive))


def _torch() -> tuple[str, str]:
    """The notebook's version without its build, and what to ask pip for."""
    import torch

    version = torch.__version__.partition("+")[0]
    return version, f"torch=={version}"


def _check_libraries(name: str, python: str, torch: str | None, missing: list[str]) -> None:
    (ours, requirement), faults, wanted = _torch(), [], [_NEEDED[each] for each in missing]
    if wanted:
        faults.append(f"lacks {', '.join(wanted)}")
    if torch is None or torch.split(".")[:2] != ours.split(".")[:2]:
        faults.insert(0, f"has {f'torch {torch}' if torch else 'no torch'} where the notebook has {ours}")
        wanted.insert(0, requirement)
    if faults:
        command = shlex.join([python, "-m", "pip", "install", *wanted])
        raise StartError(f"The node {name} {', and '.join(faults)}. Install there: {command}")
