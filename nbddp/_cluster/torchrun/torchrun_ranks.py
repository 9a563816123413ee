"""torchrun's processes, as the supervisor sees them. They cannot be killed, so they are asked to leave the job."""

from __future__ import annotations

import os
import selectors
import time
from dataclasses import dataclass, field

from nbddp._cluster import machine
from nbddp._cluster.base import LAST_WORDS, Conditions, Event, Request, Seat, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.local import LOOPBACK, ThisMachine
from nbddp._cluster.torchrun.membership import Member
from nbddp._devices import nccl
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._protocol.outgoing import Outgoing

_LEAVING = 20.0  # seconds for the ranks to leave a job; torchrun allows 30 after a signal
_GONE = "its process has ended. torchrun says how."


@dataclass
class TorchrunCluster:
    """The place of one launch. Each of its attempts has the same processes."""

    member: Member
    channels: dict[int, Channel] = field(default_factory=dict)  # by rank, once the processes have met
    lost: set[int] = field(default_factory=set)  # the ranks that have died, or have not left an attempt

    _is_this_machine = True  # as far as the user's modules and the folder go

    @property
    def nodes(self) -> int:
        return self.member.nodes

    def _where(self) -> str:
        return ""

    def _gpus_per_node(self) -> int:
        return ThisMachine()._gpus_per_node()

    def _for_another_process(self) -> TorchrunCluster:
        raise TypeError("torchrun's processes cannot be handed over")

    def close(self) -> None:
        pass

    def _start(self, request: Request, waiting: Waiting) -> TorchrunRanks:
        if self.lost:
            raise StartError(
                f"Rank {min(self.lost)} is lost, and only torchrun can replace it: see its --max-restarts."
            )
        # Frameworks read the address of a script that runs alone too, although nothing listens there.
        usual = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        if self.nodes == 1:
            usual.update({"GLOO_SOCKET_IFNAME": LOOPBACK, nccl.INTERFACE: LOOPBACK})
        network = {name: value for name, value in usual.items() if name not in request.inherited}
        seat = Seat(network, request.gpus, machine.usable_cores(), nccl.workarounds(request.gpus), is_resident=True)
        return TorchrunRanks(self, [seat._replace(node=rank // request.nprocs) for rank in range(self.member.size)])


class TorchrunRanks:
    def __init__(self, cluster: TorchrunCluster, seats: list[Seat]) -> None:
        self.size, self.seats = len(seats), seats
        self.alive = set(range(self.size))
        self.pids = {0: os.getpid()}
        self._cluster = cluster
        self._outgoing = {rank: Outgoing(channel) for rank, channel in cluster.channels.items()}
        self._selector = selectors.PollSelector()
        for rank, channel in cluster.channels.items():
            self._selector.register(channel, selectors.EVENT_READ, rank)

    def send(self, rank: int, message: object, fd: int | None = None) -> None:
        self._outgoing[rank].send(message, () if fd is None else [fd])

    def conditions(self) -> Conditions:
        return Conditions()

    def preload(self, modules: list[str]) -> None:
        pass

    def poll(self, timeout: float) -> list[Event]:
        events = []
        for key, _ in self._selector.select(timeout):
            rank, channel = key.data, self._cluster.channels[key.data]
            for message, fds in channel.drain():
                events.append(Event(rank, message, next(iter(fds), None)))
                if isinstance(message, messages.Leaving):
                    self.alive.discard(rank)
            if channel.ended:
                self._selector.unregister(channel)
                self._cluster.lost.add(rank)
                if rank in self.alive:
                    self.alive.remove(rank)
                    events.append(Event(rank, messages.RankExited(rank, None, _GONE)))
        return events

    def close(self) -> list[Event]:
        last, deadline = [], time.monotonic() + _LEAVING
        for rank in self.alive:
            self.send(rank, messages.Abandon())
        while self.alive and (left := deadline - time.monotonic()) > 0:
            for event in self.poll(left):
                if event.fd is not None:
                    os.close(event.fd)
                elif isinstance(event.message, LAST_WORDS):
                    last.append(event)
        self._cluster.lost |= self.alive
        self.alive = set()
        return last
