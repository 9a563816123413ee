"""A group of ranks on this machine."""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import selectors
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbddp._cluster import fork_server, machine
from nbddp._cluster.base import LAST_WORDS, Conditions, Event, Request, Seat, Waiting
from nbddp._devices import nccl
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._protocol.outgoing import Outgoing
from nbddp._protocol.start_method import uses_exec

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_MOST_READS = 16  # per pipe and poll: a rank that prints without pause must not starve the others
_REAPING = 5.0  # seconds; a rank stuck in a GPU driver can outlast SIGKILL


def _bind(host: str) -> socket.socket:
    """A socket on a port that the system chooses."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setblocking(True)  # whatever socket.setdefaulttimeout says
    bound.bind((host, 0))
    return bound


class _Pipe:
    def __init__(self, stream: str) -> None:
        self.stream = stream
        self.fd, self.theirs = os.pipe()
        os.set_blocking(self.fd, False)
        self.ended = False
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def read(self) -> str:
        chunks: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            while len(chunks) < _MOST_READS and not self.ended:
                chunks.append(os.read(self.fd, 1 << 16))
                self.ended = not chunks[-1]
        return self._decode(b"".join(chunks), self.ended)


@dataclass(frozen=True)
class ThisMachine:
    nodes = 1
    _is_this_machine = True

    def _where(self) -> str:
        return ""

    def _gpus_per_node(self) -> int:
        from nbddp._devices import visible  # a node's agent imports this file, and needs no torch

        return len(visible.devices())

    def _for_another_process(self) -> ThisMachine:
        return self

    def close(self) -> None:
        pass

    def _start(self, request: Request, waiting: Waiting) -> LocalRanks:
        ranks = LocalRanks(request, lambda: waiting(None), "127.0.0.1")
        # Nothing listens beyond loopback.
        network = {**ranks.rendezvous, "GLOO_SOCKET_IFNAME": LOOPBACK, nccl.INTERFACE: LOOPBACK}
        ranks.seats = [
            Seat(network, request.gpus, machine.usable_cores(), nccl.workarounds(request.gpus))
        ] * request.nprocs
        ranks.holds_gpus = bool(request.gpus)
        return ranks


class LocalRanks:
    def __init__(
        self, request: Request, waiting: Callable[[], None], address: str | None, *, serves_store: bool = False
    ) -> None:
        """Start the ranks. The first node of a job has an `address`, and `serves_store` there if it has peers."""
        self.seats: list[Seat] = []
        self.rendezvous: dict[str, str] = {}
        self.store_address: tuple[str, int] | None = None
        self._master_port: socket.socket | None = None
        self.holds_gpus = True  # whose memory must be free when `close` returns
        self.size = request.nprocs
        self.alive: set[int] = set()
        self.pids: dict[int, int] = {}
        self._channels: dict[int, Channel] = {}
        self._outgoing: dict[int, Outgoing] = {}
        self._pipes: dict[int, list[_Pipe]] = {}
        self._exits: list[messages.RankExited] = []  # heard of, and not yet passed on
        self._pipe_polls: dict[int, select.poll] = {}  # one call in place of three reads that find nothing
        self._selector = selectors.PollSelector()
        self._server, self._group, self._scratch = fork_server.open_group(request, waiting)
        self._closed = False
        try:
            self._selector.register(self._group, selectors.EVENT_READ)
            if address is not None:
                # Nothing listens on it. It is only kept from other jobs, for programs that the ranks may start.
                self._master_port = _bind(address)
                self._master_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.rendezvous = {"MASTER_ADDR": address, "MASTER_PORT": str(self._master_port.getsockname()[1])}
            for rank in range(self.size):
                with contextlib.ExitStack() as handed_over:
                    self._start(rank, address if serves_store and rank == 0 else None, handed_over)
                    # On macOS, which starts ranks by exec, our copies must stay open until then: see `Channel.send`.
                    while uses_exec() and rank in self.alive and rank not in self.pids:
                        if self._group.wait(0.1):
                            self._hear_server()
                        waiting()
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, store_host: str | None, handed_over: contextlib.ExitStack) -> None:
        self._channels[rank], theirs = Channel.pair()
        self._outgoing[rank] = Outgoing(self._channels[rank])
        handed_over.callback(os.close, theirs)
        pipes = self._pipes[rank] = []
        for stream in ("stdout", "stderr", "stack"):
            pipes.append(_Pipe(stream))
            handed_over.callback(os.close, pipes[-1].theirs)
        fds = [theirs, *(pipe.theirs for pipe in pipes)]
        if store_host is not None:
            listener = handed_over.enter_context(_bind(store_host))
            listener.listen(socket.SOMAXCONN)
            self.store_address = store_host, listener.getsockname()[1]
            fds.append(listener.fileno())
        self._group.send(messages.StartRank(rank), fds)
        self.alive.add(rank)
        self._pipe_polls[rank] = select.poll()
        for pipe in pipes:
            self._pipe_polls[rank].register(pipe.fd, select.POLLIN)
        for source in (self._channels[rank].fileno(), *(pipe.fd for pipe in pipes)):
            self._selector.register(source, selectors.EVENT_READ, rank)

    def send(self, rank: int, message: object, fd: int | None = None) -> None:
        self._outgoing[rank].send(message, () if fd is None else [fd])

    def conditions(self) -> Conditions:
        return Conditions()

    def preload(self, modules: list[str]) -> None:
        fork_server.preload(modules)

    def poll(self, timeout: float) -> list[Event]:
        ready = dict.fromkeys(key.data for key, _ in self._selector.select(0 if self._exits else timeout))
        if None in ready:
            self._hear_server()
        exits, self._exits = self._exits, []
        ranks = dict.fromkeys([*(rank for rank in ready if rank is not None), *(each.rank for each in exits)])
        events = [event for rank in ranks for event in self._hear_rank(rank)]
        return events + [Event(each.rank, each) for each in exits]

    def _hear_server(self) -> None:
        exits = self._exits
        for message, _ in self._group.drain():
            if isinstance(message, messages.RankStarted):
                self.pids[message.rank] = message.pid
            else:
                exits.append(message)
                self.alive.discard(message.rank)
        if self._group.ended:
            with contextlib.suppress(KeyError):
                self._selector.unregister(self._group)
            self._signal(self.alive, signal.SIGKILL)  # the ranks died with the fork server, but not their children
            detail = f"nbddp's fork server died, and took it along. {self._server.last_words()}".strip()
            exits += [messages.RankExited(rank, None, detail) for rank in sorted(self.alive)]
            self.alive.clear()

    def _hear_rank(self, rank: int) -> list[Event]:
        channel, events = self._channels[rank], []
        received = channel.drain()  # first, so that all that was printed before a message is in the pipes
        ready = {fd for fd, _ in self._pipe_polls[rank].poll(0)}
        for pipe in self._pipes[rank]:
            if pipe.fd in ready and (text := pipe.read()):
                events.append(Event(rank, messages.Output(pipe.stream, text)))
        for source, ended in (
            (channel.fileno(), channel.ended),
            *((pipe.fd, pipe.ended) for pipe in self._pipes[rank]),
        ):
            if ended and source in self._selector.get_map():
                self._selector.unregister(source)
        if not self.holds_gpus and any(type(message) is messages.Leaving for message, _ in received):
            self.alive.discard(rank)  # the fork server reaps it; a launch need not wait while it unmaps torch
        return events + [Event(rank, message, fds[0] if fds else None) for message, fds in received]

    def _signal(self, ranks: Iterable[int], number: int) -> None:
        for rank in self.pids.keys() & ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pids[rank], number)

    def kill(self) -> None:
        self._signal(set(self.alive), signal.SIGKILL)

    def close(self) -> list[Event]:
        if self._closed:
            return []
        self._closed, last = True, []
        try:
            deadline = time.monotonic() + _REAPING
            while self.alive and (left := deadline - time.monotonic()) > 0:
                self.kill()
                for event in self.poll(left):
                    if event.fd is not None:
                        os.close(event.fd)
                    elif isinstance(event.message, LAST_WORDS):
                        last.append(event)
        finally:
            server_died = self._group.ended
            for outgoing in self._outgoing.values():
                outgoing.close()
            for channel in (*self._channels.values(), self._group):
                channel.close()
            if self._master_port is not None:
                self._master_port.close()
            for pipes in self._pipes.values():
                for pipe in pipes:
                    os.close(pipe.fd)
            shutil.rmtree(self._scratch, ignore_errors=True)  # the fork server does too, unless it is killed first
            if server_died:
                self._server.retired = True
            self._server.group_closed()
        return last
