"""A group of ranks on a reservation's nodes. Ray carries the messages, and its object store the segments."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import ray

from nbddp._cluster.base import LAST_WORDS, Event, Request, Waiting
from nbddp._cluster.ray import ray_node
from nbddp._cluster.ray.ray_reservation import Reservation, job_id, results
from nbddp._protocol import messages
from nbddp._transfer.memory.segment import Segment

_CLOSING = 10.0  # seconds


class RayRanks:
    def __init__(
        self, reservation: Reservation, request: Request, waiting: Waiting, give_back: Callable[[], None]
    ) -> None:
        agents = self._agents = reservation.agents
        self._reservation = reservation
        self._give_back: Callable[[], None] | None = give_back
        self._nprocs = request.nprocs
        addresses = reservation.addresses if len(agents) > 1 else ["127.0.0.1"]
        starts = [
            agent.call.remote("start", request, addresses[at], at, len(agents)) for at, agent in enumerate(agents)
        ]
        seats = results(starts, waiting)
        rendezvous = {name: value for name, value in seats[0].network.items() if name.startswith("MASTER_")}
        self.seats = [
            seat._replace(network={**seat.network, **rendezvous}, store_address=seats[0].store_address)
            for seat in seats
            for _ in range(self._nprocs)
        ]
        self.size = len(self.seats)
        self.alive = set(range(self.size))
        self.pids: dict[int, int] = {}
        self._sent = [0] * len(agents)
        self._stored: tuple[Any, Any] | None = None  # the last segment, which the next rank probably gets too
        self._polls = {agent.call.remote("poll"): node for node, agent in enumerate(agents)}
        self._deliveries: dict[Any, int] = {}
        self._is_whole = True

    def _on(self, node: int) -> set[int]:
        return self.alive.intersection(range(node * self._nprocs, (node + 1) * self._nprocs))

    def send(self, rank: int, message: object, fd: int | None = None) -> None:
        if self._reservation.job != job_id():
            return
        node, local_rank = divmod(rank, self._nprocs)
        if fd is None:
            self._stored = None
        else:
            status = os.fstat(fd)
            identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
            if self._stored is None or self._stored[0] != identity:
                with Segment(os.dup(fd)) as segment:
                    self._stored = identity, ray.put(ray_node.Content(segment))
        # Pickled here, or the actor would have to import torch.
        arguments = self._sent[node], local_rank, pickle.dumps(message), [self._stored[1]] if self._stored else []
        self._deliveries[self._agents[node].call.remote("deliver", *arguments)] = node
        self._sent[node] += 1

    def poll(self, timeout: float) -> list[Event]:
        if self._reservation.job != job_id():
            self._polls.clear()
            return [
                event
                for node in range(len(self._agents))
                for event in self._lost(node, "the connection to Ray was shut down")
            ]
        events: list[Event] = []
        if self._polls:
            ray.wait(list(self._polls), timeout=timeout)
        else:
            time.sleep(timeout)
        waited_for = [*self._polls, *self._deliveries]
        for done in ray.wait(waited_for, num_returns=len(waited_for), timeout=0)[0] if waited_for else ():
            is_poll = done in self._polls
            node = self._polls.pop(done) if is_poll else self._deliveries.pop(done)
            try:
                news = ray.get(done)
            except ray.exceptions.RayError as error:
                events += self._lost(node, _why(error))
                continue
            if is_poll:
                events += self._events(node, news[0])
                self.pids.update({node * self._nprocs + rank: pid for rank, pid in news[1].items()})
                if self._on(node):
                    self._polls[self._agents[node].call.remote("poll")] = node
        return events

    def _events(self, node: int, carried: list[ray_node.Carried]) -> list[Event]:
        events = []
        for local_rank, message, content in carried:
            rank, fd = node * self._nprocs + local_rank, None
            if isinstance(message, messages.RankExited):
                message.rank, message.node = rank, self._reservation.names[node]
                self.alive.discard(rank)
            elif isinstance(message, messages.Raised):
                message.at -= self._reservation.clock_errors[node]
            if content is not None:
                with ray_node.segment_of(content) as segment:
                    fd = os.dup(segment.fd)
            events.append(Event(rank, message, fd))
        return events

    def _lost(self, node: int, why: str) -> list[Event]:
        self._is_whole, ranks = False, sorted(self._on(node))
        self.alive.difference_update(ranks)
        return [Event(rank, messages.RankExited(rank, None, why, self._reservation.names[node])) for rank in ranks]

    def preload(self, modules: list[str]) -> None:
        for agent in self._agents if modules and self._is_whole else ():
            agent.call.remote("preload", modules)

    def close(self) -> list[Event]:
        give_back, self._give_back, last = self._give_back, None, []
        if give_back is None or self._reservation.job != job_id():
            return []
        try:
            closes = [agent.call.remote("close") for agent in self._agents]
            pending = [*self._polls, *self._deliveries, *closes]  # none may reach into the next group
            self._is_whole &= not ray.wait(
                pending, num_returns=len(pending), timeout=_CLOSING if self._is_whole else 1
            )[1]
            for done, node in (*self._polls.items(), *zip(closes, range(len(closes)), strict=True)):
                try:
                    news = ray.get(done, timeout=0)
                except ray.exceptions.RayError:
                    self._is_whole = False
                else:
                    carried = news[0] if done in self._polls else news
                    last += self._events(node, [each for each in carried if isinstance(each[1], LAST_WORDS)])
        finally:
            self._polls, self._deliveries, self._stored, self.alive = {}, {}, None, set()
            (give_back if self._is_whole else self._reservation.release)()
        return last


def _why(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayActorError):
        return "its node died, or Ray's worker there did."
    return f"Ray reports {type(error).__name__}: {str(error).strip().splitlines()[-1]}"
