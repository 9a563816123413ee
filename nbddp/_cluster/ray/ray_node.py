"""What a Ray actor does on its node: run our fork server there, and pass the ranks' messages both ways."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Iterable
from typing import Any

import ray

from nbddp._cluster import fork_server, machine
from nbddp._cluster.base import Event, Home, Request, Seat
from nbddp._cluster.local import LocalRanks
from nbddp._devices import nccl
from nbddp._transfer.memory.segment import Segment

Carried = tuple[int, Any, Any]  # the local rank, the message, and its segment's bytes or None


class Content:
    """A segment's bytes. Ray copies them straight into its object store, and they load as a memoryview.

    A bare PickleBuffer would load as a class of Ray's, which a ray:// server cannot pass on.
    """

    def __init__(self, segment: Segment) -> None:
        self._bytes = segment.map() if segment.size else b""

    def __reduce_ex__(self, _: Any) -> Any:
        return memoryview, (pickle.PickleBuffer(self._bytes),)


def segment_of(content: Any) -> Segment:
    segment = Segment()
    segment.write(0, [memoryview(content)])
    return segment


class Node:
    """Ray calls these from several threads, in any order."""

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, for the actor itself
        self._ranks: LocalRanks | None = None
        self._polling = threading.Lock()
        self._delivering = threading.Lock()
        self._early: dict[int, tuple[int, bytes, list[Any]]] = {}
        self._next = 0
        self._fetched: tuple[Any, Segment] | None = None
        fork_server.keeps_spares = True
        fork_server.warm()

    def start(self, request: Request, address: str, node: int, nodes: int) -> Seat:
        with self._delivering:
            self._early, self._next = {}, 0
        env = dict(os.environ)
        ranks = self._ranks = LocalRanks(
            request._replace(inherited=env), lambda: None, address if node == 0 else None, serves_store=nodes > 1
        )
        # Left to itself, gloo listens wherever the host's name leads, which is often loopback.
        names = ("GLOO_SOCKET_IFNAME", nccl.INTERFACE) if address == "127.0.0.1" else ("GLOO_SOCKET_IFNAME",)
        network = {name: interface for name in names if name not in env and (interface := _interface_of(address))}
        gpus = sorted(map(str, ray.get_gpu_ids()))
        total = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == _node_id()) if gpus else {}
        cores = int(machine.usable_cores() * len(gpus) / total["GPU"]) if gpus else request.nprocs
        home = Home(os.getcwd(), [entry for entry in sys.path if os.path.exists(entry)], env)
        return Seat({**network, **ranks.rendezvous}, gpus, cores, nccl.workarounds(gpus), home, ranks.store_address)

    def deliver(self, number: int, rank: int, message: bytes, stored: list[Any]) -> None:
        """`stored` has the reference of the message's segment, in a list, so that Ray leaves the fetching to us."""
        with self._delivering:
            self._early[number] = rank, message, stored
            while self._next in self._early and self._ranks is not None:
                rank, message, stored = self._early.pop(self._next)
                self._next += 1
                if not stored:
                    self._fetched = None
                elif self._fetched is None or self._fetched[0] != stored[0]:
                    self._fetched = stored[0], segment_of(ray.get(stored[0]))
                self._ranks.send(rank, message, None if self._fetched is None else self._fetched[1].fd)

    def poll(self) -> tuple[list[Carried], dict[int, int]]:
        """Waits for news, and gives it with the ranks' process ids."""
        with self._polling:
            ranks = self._ranks
            events: list[Event] = []
            while ranks is not None and ranks is self._ranks and ranks.alive and not events:
                events = ranks.poll(0.5)
            return _carried(events), {} if ranks is None else ranks.pids

    def preload(self, modules: list[str]) -> None:
        fork_server.preload(modules)

    def close(self) -> list[Carried]:
        with self._delivering:
            ranks, self._ranks, self._fetched = self._ranks, None, None
        if ranks is None:
            return []
        ranks.kill()  # which also ends a poll
        with self._polling:
            return _carried(ranks.close())


def _carried(events: Iterable[Event]) -> list[Carried]:
    carried = []
    for rank, message, fd in events:
        with Segment(fd) if fd is not None else contextlib.nullcontext() as segment:
            carried.append((rank, message, None if segment is None else Content(segment)))
    return carried


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _interface_of(address: str) -> str | None:
    import psutil  # Ray brings its own

    return next(
        (name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own)), None
    )
