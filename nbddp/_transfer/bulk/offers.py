"""How the bundles that a kernel keeps get to its spare ranks, which load them while nothing runs.

The fork server takes no part, and stays clean. A spare opens the kernel's own descriptors through /proc: an index, the
bundles that it lists, and a pipe that becomes readable when the index is out of date. Where that cannot be done,
a rank loads each bundle from its job's segment.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
from collections.abc import Callable
from pathlib import Path

from nbddp._transfer.bulk import bundle
from nbddp._transfer.bulk.block import Block, Index, index_of
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.segment import Segment

MOST_BYTES = 128 << 20  # of the bundles that a spare loads
_GROWTH = 10  # about the most that loading makes of a bundle
_INDEX = "offered-by-nbddp"

loaded: dict[str, tuple[list[Block], Index]] = {}  # in a spare, by token


def name_of(token: str) -> str:
    return f"kept-by-nbddp-{token}"


class Offer:
    """The kernel's side."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self._open: tuple[Segment, int, int] | None = None  # the index, and the ends of its pipe

    def replace(self, bundles: dict[str, tuple[int, int]]) -> None:
        """Each has its descriptor and its length."""
        if set(bundles) == set(self.tokens):
            return
        old, self._open, self.tokens = self._open, None, list(bundles)
        if old is not None:
            old[0].close()
        if bundles:
            index, (reading, writing) = Segment(name=_INDEX), os.pipe()
            text = json.dumps([reading, os.fstat(reading).st_ino, bundles]).encode()
            index.write(len(text), [text])
            self._open = index, reading, writing
        if old is not None:
            os.write(old[2], b"!")  # closing would not do, if the kernel has forked
            os.close(old[1])
            os.close(old[2])


def follow(kernel: int, job: int, spares: int) -> None:
    """In a spare: hold what the kernel with this process id offers, until the descriptor `job` is readable."""

    def has_job() -> bool:
        return bool(_readable([job], 0))

    while not has_job():
        with contextlib.ExitStack() as opened:
            try:
                outdated, bundles = _read_index(kernel, opened)
            except (OSError, ValueError, LookupError):
                return _keep_only({})
            _keep_only(bundles)
            _load(kernel, bundles, min(MOST_BYTES, free_memory.free() / 4 / _GROWTH / spares), has_job)
            _readable([job, outdated], None)


def _readable(fds: list[int], timeout: int | None) -> list[tuple[int, int]]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return poll.poll(timeout)


def _is_named(path: str | Path, name: str) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(path) == f"/memfd:{name} (deleted)"
    return False


def _open(kernel: int, fd: int | str, name: str) -> Segment:
    """The kernel may have closed it, and used its number again. Opening that file could have an effect."""
    if _is_named(path := f"/proc/{kernel}/fd/{fd}", name):
        segment = Segment(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        if _is_named(f"/proc/self/fd/{segment.fd}", name):
            return segment
    raise FileNotFoundError(name)


def _read_index(kernel: int, opened: contextlib.ExitStack) -> tuple[int, dict[str, tuple[int, int]]]:
    found = [each.name for each in Path(f"/proc/{kernel}/fd").iterdir() if _is_named(each, _INDEX)]
    with _open(kernel, found[0], _INDEX) as index:
        pipe, inode, bundles = json.loads(index.whole())
    if os.stat(path := f"/proc/{kernel}/fd/{pipe}").st_ino != inode:
        raise FileNotFoundError(path)
    opened.callback(os.close, outdated := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    if os.fstat(outdated).st_ino != inode:
        raise FileNotFoundError(path)
    return outdated, bundles


def _keep_only(bundles: dict[str, tuple[int, int]]) -> None:
    if dropped := loaded.keys() - bundles.keys():
        for token in dropped:
            del loaded[token]
        free_memory.give_back()


def _load(kernel: int, bundles: dict[str, tuple[int, int]], room: float, has_job: Callable[[], bool]) -> None:
    gc.disable()
    try:
        for token, (fd, length) in bundles.items():
            if length <= room and not has_job():
                room -= length
                if token not in loaded:
                    with contextlib.suppress(Exception), _open(kernel, fd, name_of(token)) as segment:
                        blocks = bundle.load(segment.view((0, length)), ())
                        loaded[token] = blocks, index_of(blocks)
    finally:
        gc.freeze()
        gc.enable()
