"""The secret of ranks that nbddp did not start, as under torchrun. No supervisor can hand those one."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import tempfile
from pathlib import Path

from nbddp._security import private_folders

VARIABLE = "NBDDP_SECRET"


@functools.cache
def get() -> bytes:
    """The variable's value, or else the content of a private file, which is made on first use.

    The home folder comes first, since a cluster's nodes often share it. With nowhere to keep a file, the secret is this
    process's alone.
    """
    if given := os.environ.get(VARIABLE):
        return os.fsencode(given)
    with contextlib.suppress(OSError, RuntimeError):  # no home, or one that cannot be written
        if private_folders.make(home := Path.home() / ".config" / "nbddp"):
            return _read_or_make(home / "secret")
    with contextlib.suppress(OSError):
        return _read_or_make(private_folders.runtime() / "secret")
    return secrets.token_bytes()


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        # All ranks come here at once. A link shows the file whole or not at all, and the first one wins.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(), file=draft, flush=True)
            os.link(draft.name, path)
    if not (secret := path.read_bytes().strip()):
        raise OSError(f"{path} is empty.")
    return secret
