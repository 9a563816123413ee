"""Writing that a crash cannot leave half done."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".nbddp-unfinished-"


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = "What was saved before is intact. Free some space, or choose another run_dir"
        raise OSError(error.errno, f"The disk is full, so {path} could not be written. {advice}.") from None
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    with _replacing(path) as temporary, open(temporary, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def link(source: Path, target: Path) -> None:
    """Files are only ever replaced, never changed, so a second name is as good as a copy."""
    try:
        with _replacing(target) as temporary:
            os.link(source, temporary)
    except OSError:  # another disk, or one without links
        with open(source, "rb") as original, atomically(target) as copy:
            shutil.copyfileobj(original, copy, 1 << 24)
