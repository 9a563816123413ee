"""Messages with segments, both ways, over the standard input and output of a node's agent.

Only the two ends can write to the stream, so what arrives is unpickled. A large segment goes ahead of its message, in
pieces. Meanwhile only the messages of the same lane wait, so heartbeats and other ranks' news still get through.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import struct
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbddp._cluster.nodes import frames
from nbddp._cluster.nodes.chunk_cache import Chunk, ChunkCache, chunks_of, identity_of, write_at
from nbddp._cluster.nodes.frames import Frame, FrameReader
from nbddp._cluster.nodes.spool import Spool
from nbddp._compat.debug_log import log
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.segment import Segment, Span

_OBJECT, _PIECE = b"o", b"p"  # a frame's first byte
_PLACE = struct.Struct("!QQ")  # of a piece: its segment's number, and its offset
_INLINE = 1 << 18  # bytes of a segment that go within its message
_PIECE_SIZE, _BACKLOG = 1 << 19, 1 << 20
_SPOOLED_SIZE, _MOST_SPOOLED = 1 << 25, 4  # bytes of a file, and files that wait
_LINGER = 2.0  # seconds for which a node holds a segment for its other ranks
_TICK = 1.0


class _Letter(NamedTuple):
    message: Any
    segment: bytes | int | None  # its content, or the number under which it went ahead


class _Offer(NamedTuple):
    number: int
    size: int
    chunks: list[Chunk] | None  # with these it asks for a `_Want`


class _Want(NamedTuple):
    number: int
    spans: list[Span]


class _Spooled(NamedTuple):
    number: int
    span: Span
    name: str


class _Unspooled(NamedTuple):
    """One file less is waiting."""


class _Release(NamedTuple):
    """No later message refers to this segment."""

    number: int


class Progress(NamedTuple):
    done: int
    total: int
    is_outgoing: bool


@dataclass(eq=False)
class _Outgoing:
    number: int
    segment: Segment
    wanted: list[Span] | None = None
    sent: int = 0
    is_done: bool = False
    is_released: bool = False
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class _Incoming:
    segment: Segment
    total: int
    chunks: list[Chunk] | None
    received: int = 0


class Stream:
    """Any thread may send, and none waits for the other end. It owns `writing`, and the reader's descriptor."""

    def __init__(self, reader: FrameReader, writing: int, cache: ChunkCache | None = None) -> None:
        """The node's end has the `cache`, and the kernel's end asks it what it lacks."""
        self.spool: Spool | None = None
        self.writes_to_spool = False
        self.beats_every: float | None = None
        self.has_ended = False
        self._reader, self._writing, self._cache = reader, writing, cache
        self._changed = threading.Condition()
        self._ready: deque[Frame] = deque()
        self._backlog = self._spooled = 0
        self._held: dict[Hashable, deque[tuple[Frame, _Outgoing | None]]] = {}  # by lane
        self._outgoing: dict[tuple[int, ...], _Outgoing] = {}  # by what tells one file from another
        self._incoming: dict[int, _Incoming] = {}
        self._numbers = itertools.count()
        self._fault: Exception | None = None

    def serve(self, on_message: Callable[[Any, Segment | None], None]) -> Exception:
        """Receive until the stream ends, and give what ended it. The segments are the receiver's to close."""
        for work in (self._write, self._send_segments):
            threading.Thread(target=self._guard, args=[work], name="nbddp-stream", daemon=True).start()
        self._guard(functools.partial(self._read, on_message))
        self.close()
        self._incoming.clear()
        return self._fault or EOFError()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log.debug("the stream has ended", exc_info=error)
            self._fault = self._fault or error
            self.close()

    def close(self) -> None:
        with self._changed:
            self.has_ended = True
            self._held.clear()
            self._outgoing.clear()
            self._ready.clear()
            self._changed.notify_all()

    # Sending

    def send(self, message: object, fd: int | None = None, lane: Hashable = None) -> None:
        """Messages of one lane arrive in order. The file behind `fd` must not change until it has arrived."""
        with self._changed:
            if self.has_ended:
                return
            transfer, attached = None, None
            if fd is not None and (status := os.fstat(fd)).st_size <= _INLINE:
                attached = os.pread(fd, status.st_size, 0)
            elif fd is not None:
                number = next(self._numbers)
                identity = identity_of(status) if self._cache is None else (number,)  # only ranks share a segment
                if identity not in self._outgoing:
                    self._outgoing[identity] = _Outgoing(number, Segment(os.dup(fd)))
                transfer = self._outgoing[identity]
            letter = _frame_of(_Letter(message, attached if transfer is None else transfer.number))
            if transfer is None and lane not in self._held:
                return self._put(letter)
            self._held.setdefault(lane, deque()).append((letter, transfer))
            self._advance()

    def cancel(self, lanes: Collection[Hashable]) -> None:
        """Drop what still waits in these lanes."""
        with self._changed:
            for lane in lanes:
                self._held.pop(lane, None)
            self._advance(linger=0)

    def await_room(self) -> None:
        """For a sender that could outrun the connection."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended or self._backlog < 4 * _BACKLOG)

    def progress(self) -> Progress | None:
        """Of a large segment that is under way."""
        for incoming in list(self._incoming.values()):
            if incoming.received < incoming.total:
                return Progress(incoming.received, incoming.total, False)
        for each in list(self._outgoing.values()):
            if not each.is_done:
                spans = [(0, each.segment.size)] if each.wanted is None else each.wanted
                return Progress(each.sent, sum(length for _, length in spans), True)
        return None

    def _put(self, frame: Frame) -> None:
        with self._changed:
            self._ready.append(frame)
            self._backlog += sum(map(len, frame))
            self._changed.notify_all()

    def _advance(self, linger: float = _LINGER) -> None:
        """Let the messages go whose segments have gone, and release the segments that no message waits for."""
        now, awaited = time.monotonic(), set[_Outgoing | None]()
        for lane, letters in list(self._held.items()):
            while letters and ((transfer := letters[0][1]) is None or transfer.is_done):
                self._put(letters.popleft()[0])
                if transfer is not None:
                    transfer.used_at = now
            awaited.update(transfer for _, transfer in letters)
            if not letters:
                del self._held[lane]
        for identity, each in list(self._outgoing.items()):
            may_be_shared = self._cache is None and each.is_done and now < each.used_at + linger
            if each not in awaited and not may_be_shared:
                self._outgoing.pop(identity).is_released = True
                self._put(_frame_of(_Release(each.number)))
        self._changed.notify_all()

    def _write(self) -> None:
        try:
            while (batch := self._next_batch()) is not None:
                frames.write(self._writing, batch)
        except BrokenPipeError:
            pass  # the reader still gets what the other end said last
        finally:
            os.close(self._writing)

    def _next_batch(self) -> Frame | None:
        with self._changed:
            if self._outgoing:
                self._advance()
            pause = _TICK if self.beats_every is None else min(_TICK, self.beats_every)
            self._changed.wait_for(lambda: self._ready or self.has_ended, pause)
            if self.has_ended:
                return None
            if not self._ready:
                return [] if self.beats_every is None else frames.frame()
            batch = [part for frame in self._ready for part in frame]
            self._ready.clear()
            self._backlog = 0
            self._changed.notify_all()
            return batch

    def _send_segments(self) -> None:
        while self._send_next_segment():
            pass

    def _send_next_segment(self) -> bool:
        def waiting() -> _Outgoing | None:
            return next((each for each in self._outgoing.values() if not each.is_done), None)

        with self._changed:
            self._changed.wait_for(lambda: self.has_ended or waiting())
            if (transfer := waiting()) is None:
                return False
        with transfer.segment, contextlib.suppress(_Cancelled):
            self._send_segment(transfer)
        with self._changed:
            transfer.is_done = True
            self._advance()
        return True

    def _send_segment(self, transfer: _Outgoing) -> None:
        segment, number = transfer.segment, transfer.number
        chunks = chunks_of(segment) if self._cache is None else None
        transfer.wanted = [(0, segment.size)] if chunks is None else None
        self._put_for(transfer, _frame_of(_Offer(number, segment.size, chunks)))
        self._await(transfer, lambda: transfer.wanted is not None)
        for start, length in transfer.wanted or ():
            offset, end = start, start + length
            while offset < end:
                count = self._send_by_disk(transfer, offset, end) or self._send_piece(transfer, offset, end)
                offset, transfer.sent = offset + count, transfer.sent + count
        log.debug("sent %d of a segment's %d bytes", transfer.sent, segment.size)

    def _send_piece(self, transfer: _Outgoing, offset: int, end: int) -> int:
        self._await(transfer, lambda: self._backlog < _BACKLOG)
        if not (data := os.pread(transfer.segment.fd, min(_PIECE_SIZE, end - offset), offset)):
            raise OSError("a file became shorter while it was sent")
        self._put_for(transfer, frames.frame(_PIECE, _PLACE.pack(transfer.number, offset), data))
        return len(data)

    def _send_by_disk(self, transfer: _Outgoing, offset: int, end: int) -> int:
        if self.spool is None or not self.writes_to_spool or end - offset < _PIECE_SIZE:
            return 0
        self._await(transfer, lambda: self._spooled < _MOST_SPOOLED)
        span = offset, min(_SPOOLED_SIZE, end - offset)
        try:
            name = self.spool.put(transfer.segment, span)
        except OSError as error:
            log.debug("the shared disk refuses, so segments go through the stream: %s", error)
            self.writes_to_spool = False
            return 0
        with self._changed:
            self._spooled += 1
            self._put(_frame_of(_Spooled(transfer.number, span, name)))
        return span[1]

    def _await(self, transfer: _Outgoing, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended or transfer.is_released or condition())
            if self.has_ended or transfer.is_released:
                raise _Cancelled

    def _put_for(self, transfer: _Outgoing, frame: Frame) -> None:
        with self._changed:
            self._await(transfer, lambda: True)
            self._put(frame)

    # Receiving

    def _read(self, on_message: Callable[[Any, Segment | None], None]) -> None:
        while not self.has_ended:
            content = self._reader.read()
            if content[:1] == _PIECE:
                number, offset = _PLACE.unpack_from(content, 1)
                write_at(self._incoming[number].segment, offset, data := content[1 + _PLACE.size :])
                self._count(number, len(data))
            elif content:
                self._take(pickle.loads(content[1:]), on_message)

    def _take(self, item: object, on_message: Callable[[Any, Segment | None], None]) -> None:
        match item:
            case _Letter(message, None):
                on_message(message, None)
            case _Letter(message, bytes(content)):
                (segment := Segment()).write(0, [content])
                on_message(message, segment)
            case _Letter(message, int(number)):
                shared = self._incoming[number] if self._cache is not None else self._incoming.pop(number)
                on_message(message, shared.segment if self._cache is None else Segment(os.dup(shared.segment.fd)))
            case _Offer(number, size, None):
                self._incoming[number] = _Incoming(_empty_segment(size), size, None)
            case _Offer(number, _, list(chunks)) if self._cache is not None:
                segment, missing = self._cache.assemble(chunks)
                self._incoming[number] = _Incoming(segment, sum(length for _, length in missing), chunks)
                self._count(number, 0)
                self._put(_frame_of(_Want(number, missing)))
            case _Want(number, spans):
                with self._changed:
                    for each in self._outgoing.values():
                        if each.number == number:
                            each.wanted = spans
                    self._changed.notify_all()
            case _Spooled(number, span, name) if self.spool is not None:
                incoming = self._incoming.get(number)  # it may have been cancelled while the file was written
                self.spool.take(name, incoming.segment if incoming else None, span)
                self._put(_frame_of(_Unspooled()))
                if incoming is not None:
                    self._count(number, span[1])
            case _Unspooled():
                with self._changed:
                    self._spooled -= 1
                    self._changed.notify_all()
            case _Release(number):
                self._incoming.pop(number, None)

    def _count(self, number: int, received: int) -> None:
        incoming = self._incoming[number]
        incoming.received += received
        if incoming.received == incoming.total and self._cache is not None and incoming.chunks is not None:
            self._cache.add(incoming.segment, incoming.chunks)


class _Cancelled(Exception):
    """Nobody waits for the segment any more."""


def _frame_of(item: object) -> Frame:
    return frames.frame(_OBJECT, pickle.dumps(item, pickle.HIGHEST_PROTOCOL))


def _empty_segment(size: int) -> Segment:
    """A checkpoint may be larger than a laptop's memory."""
    if free_memory.fits(size):
        segment = Segment()
    else:
        with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR", "/var/tmp")) as file:
            segment = Segment(os.dup(file.fileno()))
    segment.size = size
    return segment
