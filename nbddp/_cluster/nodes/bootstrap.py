"""The first code to run on a node. It is sent as text, says what is installed there, and takes nbddp's own code.

It may use nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import io
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
import zipfile

_PATIENCE = 900  # seconds, in case the connection is lost before there are heartbeats


def main(digest: str, needed: list[str]) -> None:
    signal.alarm(_PATIENCE)
    folder, torch = os.path.join(_cache(), f"code-{digest}"), None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    facts = {"host": platform.node(), "python": sys.executable, "torch": torch, "missing": missing}
    print(json.dumps({**facts, "has_code": os.path.isdir(folder)}), flush=True)
    while not (archive := _exactly(int(_exactly(16), 16))[:-1]):  # a heartbeat; see `frames.py`
        pass
    if not os.path.isdir(folder):
        unpack(archive, folder)
    sys.path.insert(0, folder)
    importlib.import_module("nbddp._cluster.nodes.agent").main()


def _cache() -> str:
    """Code is run from there, so nobody else may be able to write to it."""
    places = os.path.expanduser("~/.cache/nbddp"), f"/tmp/nbddp-{os.getuid()}"
    for path in places:
        with contextlib.suppress(OSError):
            os.makedirs(path, 0o700, exist_ok=True)
            status = os.lstat(path)
            if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(path, os.W_OK):
                return path
    sys.exit(f"nbddp needs a folder for its code that only you can write to: {' or '.join(places)}.")


def _exactly(count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += os.read(0, count - len(data)) or sys.exit()
    return data


def unpack(archive: bytes, folder: str) -> None:
    """Nodes that share a disk may all do so at once."""
    unfinished = tempfile.mkdtemp(prefix="unfinished-", dir=os.path.dirname(folder))
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(unfinished)
        os.rename(unfinished, folder)
    except OSError:
        shutil.rmtree(unfinished, ignore_errors=True)
        if not os.path.isdir(folder):
            raise
