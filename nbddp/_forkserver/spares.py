"""Ranks that are forked ahead of time. A spare has run none of the notebook's code, and has touched no GPU."""

from __future__ import annotations

import contextlib
import os
import signal
import traceback

from nbddp._forkserver import forking
from nbddp._protocol.channel import Channel
from nbddp._protocol.start_method import uses_exec

_MOST = 16


class Spares:
    def __init__(self) -> None:
        self.wanted = 0
        self._waiting: dict[int, Channel] = {}  # by process id

    @property
    def are_short(self) -> bool:
        return len(self._waiting) < min(self.wanted, _MOST) and not uses_exec()

    def add(self) -> None:
        channel, theirs = Channel.pair()
        pid = -1
        forking.set_name(b"nbddp-spare")  # inherited, so that the child never passes for a rank
        with contextlib.suppress(OSError):
            pid = forking.fork_child()
        if pid:
            forking.set_name(b"nbddp-server")
        if pid < 0:
            self.wanted = 0
            channel.close()
            os.close(theirs)
            return
        if pid == 0:
            _stand_by(theirs, self.wanted)
        os.close(theirs)
        self._waiting[pid] = channel

    def employ(self, fds: list[int], scratch: str) -> int | None:
        """Make one a rank, and give its process id."""
        while self._waiting:
            pid = next(iter(self._waiting))
            with contextlib.closing(self._waiting.pop(pid)) as channel:
                if not channel.hung_up():
                    channel.send(scratch, fds)
                    return pid
        return None

    def child_ended(self, pid: int) -> None:
        if pid in self._waiting:
            self._waiting.pop(pid).close()
            self.wanted = 0  # until the next launch, in case it would die again

    def dismiss(self) -> None:
        while self._waiting:
            pid, channel = self._waiting.popitem()
            channel.close()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _stand_by(fd: int, spares: int) -> None:
    try:
        channel = Channel.from_fd(fd)
        from nbddp._rank import rehearsal
        from nbddp._transfer.bulk import offers

        rehearsal.rehearse()
        offers.follow(_kernel(), fd, spares)
        if (received := channel.receive()) is not None:
            channel.close()
            forking.set_name(b"nbddp-rank")
            forking.become_rank(received[1], [], received[0])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kernel() -> int:
    """The fork server's parent, or 0."""
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/stat") as status:
        return int(status.read().rpartition(")")[2].split()[1])
    return 0
