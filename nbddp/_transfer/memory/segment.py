"""Anonymous shared memory: written once, then mapped copy-on-write by whoever gets its descriptor.

It has no name, so nothing is left behind, no other user can open it, and the size of /dev/shm is no limit.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, BinaryIO

from nbddp._transfer.memory import pages

Span = tuple[int, int]  # offset and length

MAPPED_FROM = 16 * 1024  # smaller buffers are copied: whole pages for each would waste more than they save

_MAPPED_AT_ONCE = 16 << 20
_MOST_AT_ONCE = 1 << 30  # macOS refuses a read or a write of 2 GiB

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def view_of(address: int, length: int) -> memoryview:
    """The bytes at an address. The caller keeps their owner alive."""
    view: memoryview = _from_memory(address, length, _WRITABLE)
    return view


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


class Segment:
    def __init__(self, fd: int | None = None, *, name: str = "nbddp") -> None:
        """A new, empty segment, or the one behind a descriptor, which this object then owns."""
        if fd is None and (fd := pages.memory_file(name)) is None:
            with tempfile.TemporaryFile() as file:
                fd = os.dup(file.fileno())
        self.fd = fd
        self._closer = weakref.finalize(self, os.close, fd)
        self.size = os.fstat(fd).st_size
        self._in_use: list[Span] = []

    def __enter__(self) -> Segment:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, length: int, chunks: Iterable[memoryview | bytes]) -> Span:
        start = offset = _round_up(self.size, mmap.PAGESIZE) if length >= MAPPED_FROM else self.size
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                written = os.pwrite(self.fd, rest[:_MOST_AT_ONCE], offset)
                offset += written
                rest = rest[written:]
        # A mapped buffer has its pages to itself, so that a written page tells which buffer changed.
        self.size = _round_up(offset, mmap.PAGESIZE) if length >= MAPPED_FROM else offset
        return start, length

    def read(self, span: Span) -> bytearray:
        data = bytearray(span[1])
        self.read_into(span[0], memoryview(data))
        return data

    def view(self, span: Span) -> memoryview:
        """The same, with no copy of a long one."""
        return self.map()[span[0] : span[0] + span[1]] if span[1] >= MAPPED_FROM else memoryview(self.read(span))

    def open(self, span: Span) -> BinaryIO:
        return io.BytesIO(self.read(span)) if span[1] < 1 << 20 else io.BufferedReader(_Reader(self, span), 1 << 17)

    def read_into(self, offset: int, target: memoryview) -> None:
        while target:
            count = os.preadv(self.fd, [target[:_MOST_AT_ONCE]], offset)
            if not count:
                raise EOFError("a shared-memory segment is shorter than its sender said")
            offset += count
            target = target[count:]

    def copy_into(self, offset: int, target: memoryview) -> None:
        """The same. For a large buffer, copying from a mapping takes half as long as reading."""
        can_map = len(target) >= pages.LARGE and not offset % mmap.PAGESIZE and hasattr(mmap, "MAP_POPULATE")
        if can_map and offset + len(target) <= os.fstat(self.fd).st_size:
            while piece := target[:_MAPPED_AT_ONCE]:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                if (address := _libc.mmap(None, len(piece), mmap.PROT_READ, flags, self.fd, offset)) == _MAP_FAILED:
                    break
                try:
                    piece[:] = view_of(address, len(piece))
                finally:
                    _libc.munmap(address, len(piece))
                offset, target = offset + len(piece), target[len(piece) :]
        self.read_into(offset, target)

    def whole(self) -> bytearray:
        return self.read((0, os.fstat(self.fd).st_size))

    def map(self) -> memoryview:
        """A private mapping of all of it, which lasts as long as any slice of it."""
        # mmap.mmap would hold a descriptor for as long as a tensor lives in the mapping.
        size = os.fstat(self.fd).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, self.fd, 0)
        if address == _MAP_FAILED:
            raise MemoryError(f"could not map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        owner: Any = (ctypes.c_char * size).from_address(address)
        pages.mappings[address] = size
        weakref.finalize(owner, _unmap, address, size).atexit = False
        return memoryview(owner).cast("B")

    def keep(self, span: Span) -> None:
        """Note that a tensor lives in a mapping of this span."""
        self._in_use.append(span)

    def keep_only(self, spans: Iterable[Span]) -> None:
        """Free all other pages now. No other process may need them."""
        for offset, length in spans:
            self.keep((offset - offset % mmap.PAGESIZE, length + offset % mmap.PAGESIZE))
        self.keep((0, 0))
        self.trim()

    def trim(self) -> None:
        """Free the pages in which no tensor of this process lives. No other process may need them."""
        size = os.fstat(self.fd).st_size
        if not self._in_use or not hasattr(mmap, "MADV_REMOVE"):
            return
        with mmap.mmap(self.fd, size) as shared:
            free_from = 0
            for offset, length in [*sorted(self._in_use), (size, 0)]:
                if offset > free_from:
                    shared.madvise(mmap.MADV_REMOVE, free_from, offset - free_from)
                free_from = max(free_from, _round_up(offset + length, mmap.PAGESIZE))

    def close(self) -> None:
        self._closer()


class _Reader(io.RawIOBase):
    def __init__(self, segment: Segment, span: Span) -> None:
        self._segment, self._at, self._end = segment, span[0], span[0] + span[1]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: self._end - self._at]
        self._segment.read_into(self._at, target)
        self._at += len(target)
        return len(target)


def _unmap(address: int, size: int) -> None:
    del pages.mappings[address]
    _libc.munmap(address, size)
