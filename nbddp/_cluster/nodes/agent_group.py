"""One group of ranks on a node. A thread starts them, and passes on what they say until the kernel closes the group."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import signal
import socket
import sys
import threading

import psutil

from nbddp._cluster import fork_server, machine, task_variables
from nbddp._cluster.base import Event, Home, Seat, with_changes
from nbddp._cluster.local import LOOPBACK, LocalRanks
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes.chunk_cache import ChunkCache, chunks_of
from nbddp._cluster.nodes.stream import Stream
from nbddp._devices import nccl
from nbddp._protocol import messages
from nbddp._transfer.memory.segment import Segment

_LONGEST_TMPDIR = 50  # the sockets of loader workers lie below it, and a socket's path has at most 107 bytes
_OUT_OF_MEMORY = (
    "it was killed for taking more memory than its node or its job has. Ask for more, or use a smaller batch, or "
    "fewer ranks or loader workers."
)


class AgentGroup:
    def __init__(self, order: wire.OpenGroup, stream: Stream, cache: ChunkCache) -> None:
        self._order, self._stream, self._cache = order, stream, cache
        self._ranks: LocalRanks | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._oom_kills = machine.oom_kills()
        threading.Thread(target=self._live, name="nbddp-group", daemon=True).start()

    def send(self, rank: int, order: bytes, fd: int | None) -> None:
        with self._lock:
            if self._ranks is not None:
                self._ranks.send(rank, order, fd)

    def close(self) -> None:
        """It does not wait."""
        self._closing.set()
        with self._lock:
            if self._ranks is not None:
                self._ranks.kill()  # which also ends a poll

    def _tell(self, content: object, fd: int | None = None, rank: int | None = None) -> None:
        group = self._order.group
        self._stream.send(wire.News(group, content), fd, None if rank is None else (group, rank))

    def _live(self) -> None:
        try:
            self._tell(self._start())
            self._pass_on()
        except Exception as error:
            self._tell(error)
        self._closing.wait()
        with self._lock:
            ranks, self._ranks = self._ranks, None
        last = [] if ranks is None else ranks.close()
        self._stream.cancel([(self._order.group, rank) for rank in range(self._order.request.nprocs)])
        self._tell(wire.Closed([wire.Heard(rank, message) for rank, message, _ in last]))

    def _give_up_if_closed(self) -> None:
        if self._closing.is_set():
            raise fork_server.StartError("The ranks are no longer wanted.")

    def _start(self) -> Seat:
        order, home = self._order, _home(self._order.notebook)
        scratch = {"TMPDIR": "/tmp"} if len(home.env.get("TMPDIR", "")) > _LONGEST_TMPDIR else {}
        request = order.request._replace(inherited={**home.env, **scratch})
        address = order.address if order.is_first else None
        ranks = LocalRanks(request, self._give_up_if_closed, address, serves_store=order.has_peers)
        ranks.holds_gpus = bool(request.gpus)
        with self._lock:
            self._ranks = ranks
        # Left to itself, gloo listens wherever the host's name leads, which is often loopback.
        if not order.has_peers:
            network = dict.fromkeys(("GLOO_SOCKET_IFNAME", nccl.INTERFACE), LOOPBACK)
        elif "GLOO_SOCKET_IFNAME" not in home.env and (interface := _interface_towards(order.address)):
            network = {"GLOO_SOCKET_IFNAME": interface}
        else:
            network = {}
        workarounds = nccl.workarounds(request.gpus)
        return Seat({**network, **ranks.rendezvous}, request.gpus, 0, workarounds, home, ranks.store_address)

    def _pass_on(self) -> None:
        ranks, pids = self._ranks, dict[int, int]()
        assert ranks is not None
        while ranks.alive and not self._closing.is_set():
            self._stream.await_room()
            events = ranks.poll(0.1)
            if ranks.pids != pids:
                self._tell(wire.Started(pids := dict(ranks.pids)))
            for event in events:
                self._pass_on_event(event)

    def _pass_on_event(self, event: Event) -> None:
        rank, message, fd = event
        is_killed = isinstance(message, messages.RankExited) and message.code == -signal.SIGKILL
        if is_killed and self._closing.is_set():
            return
        if is_killed and machine.oom_kills() > self._oom_kills:
            message = messages.RankExited(rank, None, _OUT_OF_MEMORY)
        self._tell(wire.Heard(rank, message), fd, None if isinstance(message, messages.Heartbeat) else rank)
        if fd is not None and isinstance(message, messages.Returned) and message.update is not None:
            threading.Thread(target=self._remember, args=[Segment(fd)], daemon=True).start()
        elif fd is not None:
            os.close(fd)

    def _remember(self, segment: Segment) -> None:
        """The next launch probably sends the weights that this one has trained."""
        with segment:
            if segment.size > 1 << 20:
                self._cache.add(segment, chunks_of(segment))


def _home(notebook: wire.Notebook | None) -> Home:
    env, path = task_variables.without(os.environ), [entry for entry in sys.path if os.path.exists(entry)]
    if notebook is None:
        return Home(os.getcwd(), path, env)
    env = with_changes(env, notebook.first_env, notebook.env)
    return Home(os.getcwd(), path, env, notebook.env, sees_notebook=os.path.isdir(notebook.cwd))


def _interface_towards(address: str) -> str | None:
    """Connecting a datagram socket only looks up the route, and sends nothing."""
    family = socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses):
                return name
    return None
