"""Writing that a crash cannot leave half done."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

UNFINISHED = ".nbddp-unfinished-"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_full(error: OSError, path: Path) -> OSError:
    advice = "What was saved before is intact. Free some space, or choose another run_dir"
    return OSError(error.errno, f"The disk is full, so {path} could not be written. {advice}.")


@contextlib.contextmanager
def atomically(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    temporary = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise disk_full(error, path) from None
    finally:
        temporary.unlink(missing_ok=True)


def copy(source: Path, target: Path) -> None:
    """Not a hard link: whoever then copied a file over one name would change the other."""
    with open(source, "rb") as original, atomically(target) as file:
        shutil.copyfileobj(original, file, 1 << 24)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
