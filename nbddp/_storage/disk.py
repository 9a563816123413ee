"""The few file operations by which tensors are read and written a piece at a time.

A rank whose node does not see the notebook's disk has another `current`, which asks the supervisor to do them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from nbddp._storage import files

_AT_ONCE = 1 << 20  # bytes


class Disk:
    """Each method raises FileNotFoundError for a path that this machine does not have."""

    def stamp(self, path: str) -> tuple[int, int]:
        """A file's size and the time of its last change."""
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns

    def names(self, path: str) -> list[str] | None:
        """A folder's entries, or None for a file."""
        try:
            return sorted(os.listdir(path))
        except NotADirectoryError:
            return None

    def read(self, path: str, start: int, length: int) -> bytearray:
        with open(path, "rb", buffering=0) as file:
            return read_at(file.fileno(), start, length, path)

    @contextlib.contextmanager
    def here(self, path: str) -> Iterator[str]:
        """A path at which this process can map the whole file."""
        with open(path, "rb"):
            yield path

    def append(self, path: str, data: bytes | memoryview) -> None:
        with _naming_a_full_disk(path), open(path, "ab") as file:
            file.write(data)

    def sync(self, path: str) -> None:
        with _naming_a_full_disk(path), open(path, "rb+") as file:
            os.fsync(file.fileno())

    def move(self, path: str, target: str) -> None:
        os.stat(path)
        Path(target).parent.mkdir(exist_ok=True)
        os.replace(path, target)

    def remove(self, path: str) -> None:
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def checksum(self, path: str, start: int, length: int) -> str:
        status = os.stat(path)
        return _checksum(path, start, length, status.st_ino, status.st_size, status.st_ctime_ns)


current = Disk()


def read_at(fd: int, start: int, length: int, name: str) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        if not (count := os.preadv(fd, [rest[: 1 << 30]], start + length - len(rest))):
            raise ValueError(f"{name} is truncated: it ends before byte {start + length:,}.")
        rest = rest[count:]
    return data


def checksum_of(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


@functools.lru_cache(1 << 15)
def _checksum(path: str, start: int, length: int, *_: int) -> str:
    """The other arguments tell versions of the file apart, so that each is read once."""
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        for at in range(start, start + length, _AT_ONCE):
            hasher.update(os.pread(file.fileno(), min(_AT_ONCE, start + length - at), at))
    return hasher.hexdigest()


@contextlib.contextmanager
def _naming_a_full_disk(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (files.disk_full(error, Path(path)) if files.is_disk_full(error) else error) from None
