"""A group of ranks on several nodes, as the supervisor sees it."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import time
from collections.abc import Sequence
from typing import Any

from nbddp._cluster.base import LAST_WORDS, Conditions, Event, Request, Seat, Transfer, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import addresses
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes.node import Node, NodeLost, numbers
from nbddp._cluster.nodes.reservations import Reservation
from nbddp._protocol import messages
from nbddp._transfer.memory.segment import Segment

_CLOSING = 10.0  # seconds for the nodes to end their ranks
_CLOSING_AFTER_A_LOSS = 2.0


class NodeRanks:
    def __init__(self, places: Sequence[tuple[Reservation, Node]], request: Request) -> None:
        """It gives each of the reservations back as it is closed."""
        self._places, self._nodes = list(places), [node for _, node in places]
        self._reservations = list(dict.fromkeys(reservation for reservation, _ in places))
        self._request, self._group = request, next(numbers)
        self._inbox: queue.SimpleQueue[tuple[int, Any, Segment | None]] = queue.SimpleQueue()
        self._early: list[tuple[int, Any, Segment | None]] = []  # from nodes that started before the others
        self._open: set[int] = set()  # the nodes that have the group
        self.size = request.nprocs * len(places)
        self.alive = set(range(self.size))
        self.pids: dict[int, int] = {}
        self.seats: list[Seat] = []

    def start(self, gpus: Sequence[list[str]], waiting: Waiting) -> None:
        """`gpus` are each node's."""
        request, nodes = self._request, self._nodes
        address = addresses.of_the_first([node.info for node in nodes], request.env.get("GLOO_SOCKET_IFNAME"))
        for at, (reservation, node) in enumerate(self._places):
            self._open.add(at)
            node.listen(self._group, functools.partial(_post, self._inbox, at))
            own, notebook = request._replace(gpus=gpus[at], inherited={}), reservation.notebook_for(request)
            node.stream.send(wire.OpenGroup(self._group, own, address, at == 0, len(nodes) > 1, notebook))
        seats: dict[int, Seat] = {}
        while len(seats) < len(nodes):
            try:
                at, content, _ = news = self._inbox.get(timeout=0.1)
            except queue.Empty:
                waiting(None)
                continue
            if isinstance(content, NodeLost):
                self._open.discard(at)
                raise NodeLost(f"The node {nodes[at].name} was lost before the ranks had started: {content}")
            if isinstance(content, Exception):
                raise StartError(f"The ranks could not be started on {nodes[at].name}: {content}")
            if isinstance(content, Seat):
                seats[at] = content
            else:
                self._early.append(news)
        rendezvous = {name: value for name, value in seats[0].network.items() if name.startswith("MASTER_")}
        for at, node in enumerate(nodes):
            network, cores = {**seats[at].network, **rendezvous}, node.info.cores
            seat = seats[at]._replace(network=network, cores=cores, store_address=seats[0].store_address, node=at)
            self.seats += [seat] * request.nprocs

    def send(self, rank: int, message: object, fd: int | None = None) -> None:
        at, local_rank = divmod(rank, self._request.nprocs)
        if at in self._open:
            order = wire.Deliver(self._group, local_rank, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            self._nodes[at].stream.send(order, fd, (self._group, local_rank))

    def poll(self, timeout: float) -> list[Event]:
        for reservation in self._reservations:
            reservation.check()
        arrived, self._early = self._early, []
        with contextlib.suppress(queue.Empty):
            if not arrived:
                arrived.append(self._inbox.get(timeout=timeout))
            for _ in range(self._inbox.qsize()):
                arrived.append(self._inbox.get_nowait())
        return [event for news in arrived for event in self._events(*news)]

    def _events(self, at: int, content: object, segment: Segment | None) -> list[Event]:
        first, node = at * self._request.nprocs, self._nodes[at]
        match content:
            case wire.Started(pids):
                self.pids.update({first + rank: pid for rank, pid in pids.items()})
            case wire.Heard(rank, message):
                with segment or contextlib.nullcontext():
                    fd = os.dup(segment.fd) if segment else None
                return [Event(first + rank, self._note(at, first + rank, message), fd)]
            case Exception():
                if isinstance(content, NodeLost):
                    self._open.discard(at)
                lost = sorted(self.alive.intersection(range(first, first + self._request.nprocs)))
                self.alive.difference_update(lost)
                return [Event(rank, messages.RankExited(rank, None, str(content), node.name)) for rank in lost]
        return []

    def _note(self, at: int, rank: int, message: messages.FromRank) -> messages.FromRank:
        reservation, node = self._places[at]
        if isinstance(message, messages.RankExited):
            self.alive.discard(rank)
            if (message.code is None or message.code < 0) and (why := reservation.why_over()) is not None:
                return messages.RankExited(rank, None, why, node.name)
            return messages.RankExited(rank, message.code, message.detail, node.name)
        if isinstance(message, messages.Leaving) and not self._request.gpus:
            self.alive.discard(rank)  # as on the node, where no `RankExited` is waited for
        elif isinstance(message, messages.Raised):
            message.at -= node.clock_error
        return message

    def conditions(self) -> Conditions:
        conditions = self._reservations[0].conditions()
        moving = [(node, progress) for node in self._nodes if (progress := node.stream.progress()) is not None]
        if not moving:
            return conditions
        names = ", ".join(node.name for node, _ in moving[:3]) + (" and more" if moving[3:] else "")
        done, total = (sum(progress[field] for _, progress in moving) for field in (0, 1))
        return conditions._replace(transfer=Transfer(names, moving[0][1].is_outgoing, done, total))

    def preload(self, modules: list[str]) -> None:
        for node in self._nodes if modules else ():
            node.stream.send(messages.Preload(modules))

    def close(self) -> list[Event]:
        reservations, self._reservations, last = self._reservations, [], list[Event]()
        try:
            for at in self._open:
                self._nodes[at].stream.cancel([(self._group, rank) for rank in range(self._request.nprocs)])
                self._nodes[at].stream.send(wire.CloseGroup(self._group))
            is_whole = all(node.is_up for node in self._nodes)
            deadline = time.monotonic() + (_CLOSING if is_whole else _CLOSING_AFTER_A_LOSS)
            while self._open and (left := deadline - time.monotonic()) > 0:
                for reservation in reservations:
                    reservation.check()
                with contextlib.suppress(queue.Empty):
                    last += self._last_words(*self._inbox.get(timeout=min(left, 0.1)))
        finally:
            for node in self._nodes:
                node.listen(self._group, None)
            self._open, self.alive, self._inbox = set(), set(), queue.SimpleQueue()
            for reservation in reservations:
                reservation.give_back()
        return last

    def _last_words(self, at: int, content: object, segment: Segment | None) -> list[Event]:
        heard = [content] if isinstance(content, wire.Heard) and segment is None else []
        if isinstance(content, (wire.Closed, NodeLost)):
            self._open.discard(at)
            heard = content.last_words if isinstance(content, wire.Closed) else []
        first = at * self._request.nprocs
        return [Event(first + rank, message) for rank, message in heard if isinstance(message, LAST_WORDS)]


def _post(inbox: queue.SimpleQueue[Any], at: int, content: object, segment: Segment | None) -> None:
    inbox.put((at, content, segment))
