"""What the three kinds of cluster have in common."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nbddp._cluster.base import Ranks, Request, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes.node import Node, NodeLost, gpus_of, results
from nbddp._cluster.nodes.node_ranks import NodeRanks
from nbddp._cluster.nodes.reservations import Reservation

Place = tuple[Reservation, Node]


class RemoteCluster(abc.ABC):
    nodes: int
    _is_this_machine = False
    _assigns_gpus = True  # a scheduler chooses them, so `devices` only says how many

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _where(self, node: int | None = None) -> str:
        """As in "2 Slurm nodes". With `node`, that one alone."""

    @abc.abstractmethod
    def _gpus_per_node(self) -> int: ...

    @abc.abstractmethod
    def _reserve(self, request: Request, waiting: Waiting, node: int | None) -> list[Place]:
        """Become a user of nodes with room for `request.side_by_side` such groups each. With `node`, that one alone."""

    @abc.abstractmethod
    def _for_another_process(self) -> Self: ...

    @abc.abstractmethod
    def _for_trials(self, nprocs: int, gpus: int | None, most: int | None, count: int) -> list[TrialPlace]:
        """Where a sweep's `count` trials run side by side, each on one node. `most` is `max_parallel`.

        `gpus` is how many of each node's the user has listed, or 0 for all, or None for trials on the CPU.
        """

    def _reach(self) -> None:
        """At a launch, in the user's own thread: whatever may have to ask the user."""
        return None

    def _shares(self, slots: int, most: int | None, count: int) -> list[TrialPlace]:
        """At most `slots` on each node, evenly."""
        slots = max(1, min(slots, -(-min(most or count, count) // self.nodes)))
        return [TrialPlace(Share(self, node), slot, slots) for slot in range(slots) for node in range(self.nodes)]

    def _start(self, request: Request, waiting: Waiting, node: int | None = None) -> Ranks:
        for is_last_try in (False, True):
            places = self._reserve(request, waiting, node)
            nodes, ranks = [each for _, each in places], NodeRanks(places, request)
            was_kept = any(each.ready.done() for each in nodes)
            with contextlib.ExitStack() as unless_started:
                unless_started.callback(ranks.close)
                try:
                    results([each.ready for each in nodes], waiting)
                    ranks.start(self._gpus_for(nodes, request, waiting, is_share=node is not None), waiting)
                except NodeLost as error:
                    if was_kept and not is_last_try:
                        continue  # it went away while it was kept
                    raise StartError(str(error)) from None
                unless_started.pop_all()
            break
        return ranks

    def _gpus_for(
        self, nodes: Sequence[Node], request: Request, waiting: Waiting, *, is_share: bool
    ) -> list[list[str]]:
        if request.claimed:
            return list(map(list, request.claimed))
        if not request.gpus:
            return [[] for _ in nodes]
        is_by_index = is_share or not self._assigns_gpus
        wanted = list(map(int, request.gpus)) if is_by_index else list(range(len(request.gpus)))
        chosen = []
        for node, visible in zip(nodes, gpus_of(nodes, waiting), strict=True):
            if max(wanted) >= len(visible):
                raise StartError(
                    f"This run needs {max(wanted) + 1} GPU{'s' * (max(wanted) > 0)} on {node.name}, and torch can use "
                    f'{len(visible) or "none"} there. Install a build of torch for its GPUs, or use devices="cpu".'
                )
            chosen.append([visible[index] for index in wanted])
        return chosen


@dataclass(frozen=True)
class Share:
    """One node of a cluster, as the place of a sweep's trial."""

    whole: RemoteCluster
    node: int | None  # None leaves the choice to the cluster

    nodes = 1
    _is_this_machine = False

    def _where(self) -> str:
        return self.whole._where(self.node)

    def _gpus_per_node(self) -> int:
        return self.whole._gpus_per_node()

    def _start(self, request: Request, waiting: Waiting) -> Ranks:
        return self.whole._start(request, waiting, self.node)

    def _for_another_process(self) -> Share:
        return Share(self.whole._for_another_process(), self.node)

    def close(self) -> None:
        self.whole.close()


class TrialPlace(NamedTuple):
    share: Share
    slot: int  # which of the node's GPUs it has, counted in groups of nprocs
    slots: int  # on that node


def check_seconds(name: str, seconds: object, least: float = 0) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}.")
    if not seconds >= least:
        raise ValueError(f"{name} must be at least {least:g} seconds, not {seconds!r}.")
    return min(float(seconds), threading.TIMEOUT_MAX / 2)


def check_nodes(nodes: object) -> int:
    if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
        raise ValueError(f"nodes must be a whole number, at least 1, not {nodes!r}.")
    return nodes
