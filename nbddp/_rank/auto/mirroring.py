"""The state of a job whose ranks all run one program, and the two ways in which they check that they still do."""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from nbddp._compat import user_code
from nbddp._rank import context
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop.timing import StepTimer
from nbddp._security import signing

_ROUNDING = 1e-2  # a GPU's sums differ from run to run, and half precision magnifies that
_ADVICE = (
    "With auto=True all ranks must do the same. Look for a condition or a value that depends on the rank, on the "
    "process, on a thread's timing, or on randomness from outside Python, NumPy and torch."
)


@dataclass
class Mirror:
    rank: int
    size: int
    channel: Any  # a gloo group, so that a meeting never waits for the device
    timer: StepTimer
    tell: Callable[[str], object]  # the user
    thread: int = field(default_factory=threading.get_ident)  # the program's
    pid: int = field(default_factory=os.getpid)
    is_private: bool = False  # this rank does work of its own: its rows, its batch, or an effect for all
    is_in_backward: bool = False
    _told: set[Any] = field(default_factory=set)

    def note(self, key: Any, text: str) -> None:
        """Tell the user once."""
        if self.rank == 0 and key not in self._told:
            self._told.add(key)
            self.tell(text)

    @contextlib.contextmanager
    def privately(self) -> Iterator[None]:
        before, self.is_private = self.is_private, True
        try:
            yield
        finally:
            self.is_private = before

    def meet(self, what: str, outline: Any = None, *, number: int = 0, checksum: float = 0.0) -> list[int]:
        """A collective that gives each rank's `number`.

        Raises unless all ranks are at the same line for the same thing, with an equal `outline` and a close `checksum`.
        """
        file, line = user_code.line() or ("", 0)
        own = [digest((what, os.path.basename(file), line)), digest(outline), number, checksum]
        everyones = torch.empty(self.size, len(own), dtype=torch.float64, device="cpu")
        dist.all_gather(list(everyones), torch.tensor(own, dtype=torch.float64, device="cpu"), group=self.channel)
        places, outlines, numbers, checksums = everyones.T.tolist()
        if len(set(places)) > 1:
            places = self._exchange(f"{what} at {_name_of(file, line)}" if file else what)
            where = "; ".join(f"rank {rank} came to {place}" for rank, place in enumerate(places))
            raise RuntimeError(f"The ranks' control flow has parted: {where}.\n{_ADVICE}")
        is_apart = math.isfinite(sum(checksums)) and not math.isclose(min(checksums), max(checksums), rel_tol=_ROUNDING)
        if is_apart or len(set(outlines)) > 1:
            raise RuntimeError(f"The ranks have different values in {what} at {_name_of(file, line)}.\n{_ADVICE}")
        return [int(each) for each in numbers]

    def gather(self, what: str, obj: Any) -> list[Any]:
        """A collective that gives each rank's object."""
        self.meet(what)
        return self._exchange(obj)

    def _exchange(self, obj: Any) -> list[Any]:
        content = signing.dumps(obj)
        lengths = torch.empty(self.size, 1, dtype=torch.int64, device="cpu")
        dist.all_gather(list(lengths), torch.tensor([len(content)], device="cpu"), group=self.channel)
        parts = [bytearray(int(lengths.max())) for _ in range(self.size)]
        own = torch.frombuffer(content.ljust(len(parts[0]), b"\0"), dtype=torch.uint8)
        dist.all_gather([torch.frombuffer(part, dtype=torch.uint8) for part in parts], own, group=self.channel)
        return [signing.loads(part[: int(lengths[rank])], f"rank {rank}") for rank, part in enumerate(parts)]

    def roll_call(self, what: str, facts: Any = None) -> list[Any] | None:
        """Each rank's facts, or None if this rank is alone here. It is slower than `meet`, and cannot go wrong."""
        assert roll_call.ask_supervisor is not None and context.current is not None
        file, line = user_code.line() or ("", 0)
        before, context.current.waits_in = context.current.waits_in, what
        try:
            found: list[Any] | None = roll_call.ask_supervisor((what, os.path.basename(file), line), facts, False)
        finally:
            context.current.waits_in = before
        return found


current: Mirror | None = None


def of_the_program() -> Mirror | None:
    """None unless the code that is running is what all ranks run."""
    mirror = current
    if mirror is None or mirror.is_private or mirror.thread != threading.get_ident() or mirror.pid != os.getpid():
        return None
    return mirror


def digest(value: Any) -> int:
    """Small enough for a float."""
    return xxhash.xxh3_64_intdigest(repr(value).encode(errors="replace")) >> 12


def _name_of(file: str, line: int) -> str:
    is_a_cell = "ipykernel_" in file or file.startswith("<")
    where = f"line {line}" if is_a_cell else f"{os.path.basename(file)}, line {line}"
    return f"{where} (`{text}`)" if (text := linecache.getline(file, line).strip()) else where
