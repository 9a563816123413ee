"""What a node keeps of the segments that it has had, so that the same bytes need not be sent again.

A segment is cut into chunks where its content says, and not at fixed offsets. Large buffers begin on a page, so a
tensor gives the same chunks wherever in a segment it lies.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from typing import NamedTuple

import xxhash

from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.segment import Segment, Span

_PAGE = 4096
_SHORTEST, _LONGEST = 1 << 16, 1 << 22  # bytes of a chunk
_ONE_PAGE_IN = 127  # begins a chunk; a prime, so that counting data has such pages too
_BLOCK = 1 << 20
_MOST_SEGMENTS = 16


class Chunk(NamedTuple):
    length: int
    digest: int


_cutting = threading.Lock()
_last_cut: dict[tuple[int, ...], list[Chunk]] = {}


def identity_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def chunks_of(segment: Segment) -> list[Chunk]:
    """One job's segment is read once, however many nodes and trials get it."""
    global _last_cut
    with _cutting:
        if (identity := identity_of(os.fstat(segment.fd))) not in _last_cut:
            _last_cut = {identity: _cut(segment)}
        return _last_cut[identity]


def _cut(segment: Segment) -> list[Chunk]:
    chunks, hasher, start = [], xxhash.xxh3_128(), 0
    buffer = memoryview(bytearray(_BLOCK))
    for offset in range(0, segment.size, _BLOCK):
        block, hashed = buffer[: segment.size - offset], 0
        segment.read_into(offset, block)
        for page, word in enumerate(block[: len(block) // 8 * 8].cast("Q")[:: _PAGE // 8].tolist()):
            length = offset + page * _PAGE - start
            if length >= _LONGEST or (word % _ONE_PAGE_IN == 1 and length >= _SHORTEST):
                hasher.update(block[hashed : page * _PAGE])
                chunks.append(Chunk(length, hasher.intdigest()))
                hasher.reset()
                start, hashed = start + length, page * _PAGE
        hasher.update(block[hashed:])
    return [*chunks, Chunk(segment.size - start, hasher.intdigest())]


class _Cached:
    def __init__(self, segment: Segment, chunks: list[Chunk]) -> None:
        self.segment, self.chunks = Segment(os.dup(segment.fd)), chunks  # it is closed with its last reference
        self.offsets: dict[Chunk, int] = {}
        offset = 0
        for chunk in chunks:
            self.offsets[chunk] = offset
            offset += chunk.length


class ChunkCache:
    """Any thread may call. It never holds more than half of what is still free, within the job's limit."""

    def __init__(self) -> None:
        self._cached: list[_Cached] = []  # the last used is last
        self._lock = threading.Lock()

    def assemble(self, chunks: list[Chunk]) -> tuple[Segment, list[Span]]:
        """A segment that has those of the chunks which are known, and the spans that it still lacks."""
        with self._lock:
            if (same := next((each for each in self._cached if each.chunks == chunks), None)) is not None:
                return Segment(os.dup(same.segment.fd)), []
            sources = self._cached[::-1]
        segment, missing, taken = Segment(), list[Span](), Counter[_Cached]()
        os.ftruncate(segment.fd, sum(chunk.length for chunk in chunks))
        for chunk in chunks:
            offset = segment.size
            if (source := next((each for each in sources if chunk in each.offsets), None)) is not None:
                write_at(segment, offset, source.segment.read((source.offsets[chunk], chunk.length)))
                taken[source] += chunk.length
            elif missing and sum(missing[-1]) == offset:
                missing[-1] = missing[-1][0], missing[-1][1] + chunk.length
            else:
                missing.append((offset, chunk.length))
            segment.size += chunk.length
        with self._lock:  # the new segment takes the place of those that it mostly repeats
            self._cached = [each for each in self._cached if taken[each] < 0.9 * each.segment.size]
        return segment, missing

    def add(self, segment: Segment, chunks: list[Chunk]) -> None:
        """Nobody may change the segment afterwards."""
        with self._lock:
            others = [each for each in self._cached if each.chunks != chunks]
            self._cached = [*others, _Cached(segment, chunks)][-_MOST_SEGMENTS:]
        self.shrink()

    def shrink(self) -> None:
        with self._lock:
            while self._cached and sum(each.segment.size for each in self._cached) > free_memory.free() / 2:
                del self._cached[0]

    def clear(self) -> None:
        with self._lock:
            self._cached = []


def write_at(segment: Segment, offset: int, data: bytes | bytearray | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(segment.fd, rest, offset)
        offset, rest = offset + written, rest[written:]
