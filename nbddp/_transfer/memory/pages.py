"""Whether a buffer in a copy-on-write mapping was ever written, without reading the buffer.

Linux's /proc/self/pagemap has eight bytes per page. A page that was written is no longer the file's.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterable

mappings: dict[int, int] = {}  # the address and size of each private mapping of a segment

_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in an entry's highest byte
_IS_OWN_COPY = bytes(bool(flags & (_PRESENT | _SWAPPED)) and not flags & _OF_FILE for flags in range(256))


_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)  # conda's Python has none in `os`
_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int | None:
    """A descriptor, or None on a system that has no such files."""
    if _memfd_create is None:
        return None
    if (fd := int(_memfd_create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_HUGE_PAGES, _POPULATE_WRITE = 14, 23  # Linux's; the second since 5.14
LARGE = 2 << 20  # bytes, as a huge page has


def _advise(address: int, length: int, advice: int) -> None:
    """For the pages that are wholly these bytes'. It changes none of them, and may fail."""
    start, end = address + -address % mmap.PAGESIZE, (address + length) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        _madvise(start, end - start, advice)


def will_fill(address: int, length: int) -> None:
    """Of new memory. A fault for each small page takes three times as long as filling it."""
    if length >= LARGE:
        _advise(address, length, _HUGE_PAGES)


def will_write(address: int, length: int) -> None:
    """Copying mapped pages in one call takes half as long as a fault for each."""
    if is_mapped(address):
        _advise(address, length, _POPULATE_WRITE)


def let_go(address: int, length: int) -> None:
    """Unmap pages that were only read. They come back if they are read again. No thread may be writing to them."""
    if length >= LARGE // 2 and untouched(address, length):
        _advise(address, length, mmap.MADV_DONTNEED)


def is_mapped(address: int) -> bool:
    return any(start <= address < start + size for start, size in list(mappings.items()))


def origins(buffers: Iterable[tuple[int, int]]) -> list[tuple[int, int] | None]:
    """For each address and length, the file's inode and the offset there if the bytes are `untouched`, or else None."""
    files = []
    with contextlib.suppress(OSError), open("/proc/self/maps") as lines:
        for span, _, offset, _, inode, *_ in (line.split() for line in lines if "memfd:" in line):
            start, end = (int(each, 16) for each in span.split("-"))
            files.append((start, end, int(inode), int(offset, 16)))
    return [
        next(((inode, offset + address - start) for start, end, inode, offset in files if start <= address < end), None)
        if untouched(address, length)
        else None
        for address, length in buffers
    ]


def untouched(address: int, length: int) -> bool:
    """True only if these bytes are certainly still those of the segment that they were mapped from."""
    return is_mapped(address) and _pagemap_works() and not _written(address, length)


def _written(address: int, length: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + length - 1) // mmap.PAGESIZE
    size = 8 * (last - first + 1)
    fd = os.open("/proc/self/pagemap", os.O_RDONLY)
    try:
        entries = os.pread(fd, size, 8 * first)
    finally:
        os.close(fd)
    return len(entries) < size or 1 in entries[7::8].translate(_IS_OWN_COPY)


@functools.cache
def _pagemap_works() -> bool:
    """Sandboxes hide pagemap or fill it with zeros, so try it on a page of known history."""
    if sys.platform != "linux" or sys.byteorder != "little":
        return False
    try:
        if (fd := memory_file("nbddp-probe")) is None:
            return False
        with open(fd, "wb") as file:
            file.truncate(mmap.PAGESIZE)
            with mmap.mmap(file.fileno(), mmap.PAGESIZE, access=mmap.ACCESS_COPY) as page:
                address = ctypes.addressof(ctypes.c_char.from_buffer(page))
                clean = page[0] == 0 and not _written(address, 1)
                page[0] = 1
                return clean and _written(address, 1)
    except OSError:
        return False
