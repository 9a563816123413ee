"""Messages and file descriptors over one end of a socket pair.

A socket pair has no address, so only the processes that inherited an end can reach it. That is what
makes it safe to unpickle what arrives.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("!QB")  # the body's length, and how many descriptors belong to it
MOST_FDS = 16
_READ_SIZE = 1 << 16

Received = tuple[Any, list[int]]


def frame_of(message: object, fd_count: int = 0) -> bytes:
    body = message if isinstance(message, bytes) else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(body), fd_count) + body


class Channel:
    """Any thread may send; one thread receives. The receiver owns the descriptors that it gets."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # whatever socket.setdefaulttimeout says
        sock.set_inheritable(False)
        self._sock = sock
        self._sending = threading.Lock()
        self._buffer = bytearray()
        self._fds: deque[int] = deque()
        self.ended = False
        _open_channels.add(self)

    @classmethod
    def from_fd(cls, fd: int) -> Channel:
        return cls(socket.socket(fileno=fd))

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """A channel, and the descriptor of its other end, to hand over and then close."""
        ours, theirs = socket.socketpair()
        return cls(ours), theirs.detach()

    def fileno(self) -> int:
        return self._sock.fileno()

    def send(self, message: object, fds: Sequence[int] = (), *, after: Sequence[object] = ()) -> None:
        """Send a message, or the bytes of a pickled one. A peer that is gone shows as `ended`.

        It goes `after` these others in one write, which wakes the peer once.
        macOS kills a socket among `fds` if this message is its last holder. Keep it open until it has arrived.
        """
        self.write(b"".join([*map(frame_of, after), frame_of(message, len(fds))]), fds)

    def write_some(self, frame: bytes, fds: Sequence[int]) -> int:
        """As much as fits now. The descriptors go with the first byte."""
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        try:
            return self._sock.sendmsg([frame], extras, socket.MSG_DONTWAIT)
        except (BrokenPipeError, ConnectionResetError):
            return len(frame)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EMSGSIZE):
                raise
            return 0

    def stop_writing(self) -> None:
        """This also frees a thread that waits in `write`."""
        self._sock.shutdown(socket.SHUT_WR)

    def write(self, frame: bytes, fds: Sequence[int]) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            sent = self._send_fds(frame, fds) if fds else 0
            if sent < len(frame):
                self._sock.sendall(memoryview(frame)[sent:])

    def _send_fds(self, frame: bytes, fds: Sequence[int]) -> int:
        while True:
            try:
                return socket.send_fds(self._sock, [frame], fds)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # macOS says so of a full buffer, where Linux waits
                    raise
            time.sleep(0.001)

    def receive(self) -> Received | None:
        """Wait for the next message. None means that the peer is gone."""
        while (received := self._take()) is None and not self.ended:
            self._read(0)
        return received

    def drain(self) -> list[Received]:
        """The messages that have arrived, without waiting."""
        while not self.ended and self._read(socket.MSG_DONTWAIT):
            pass
        return list(iter(self._take, None))

    def wait(self, timeout: float) -> bool:
        """Whether there is something to read, or the peer is gone, within that many seconds."""
        poll = select.poll()
        poll.register(self._sock, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def hung_up(self) -> bool:
        """Whether the peer is gone, even if messages of its are still unread."""
        poll = select.poll()
        poll.register(self._sock, select.POLLHUP)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.ended = True
        self._sock.close()
        while self._fds:
            os.close(self._fds.pop())

    def _read(self, flags: int) -> bool:
        try:
            data, extras, _, _ = self._sock.recvmsg(_READ_SIZE, socket.CMSG_SPACE(4 * MOST_FDS), flags)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            data, extras = b"", []
        for _, _, packed in extras:
            for (fd,) in struct.iter_unpack("i", packed):
                os.set_inheritable(fd, False)
                self._fds.append(fd)
        self._buffer += data
        self.ended = not data
        return bool(data)

    def _take(self) -> Received | None:
        if len(self._buffer) < _HEADER.size:
            return None
        length, fd_count = _HEADER.unpack_from(self._buffer)
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        if len(self._fds) < fd_count:
            raise OSError("nbddp ran out of file descriptors. Close some files, or raise `ulimit -n`.")
        body = self._buffer[_HEADER.size : end]
        del self._buffer[:end]
        return pickle.loads(body), [self._fds.popleft() for _ in range(fd_count)]


_open_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_in_child() -> None:
    # A forked child, such as a loader worker, would keep the socket open after its parent died, and
    # the peer would never notice the death.
    for channel in list(_open_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_in_child)
