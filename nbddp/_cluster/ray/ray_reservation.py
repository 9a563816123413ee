"""A placement group with an agent on each of its nodes."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nbddp._cluster.base import Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import handshake, reservations
from nbddp._cluster.nodes.node import Loss, Node, results
from nbddp._cluster.ray.ray_transport import RayTransport, carrier_class, job_id


class RayReservation(reservations.Reservation):
    def __init__(self, key: str, nodes: int, bundle: dict[str, float], waiting: Waiting, *, patience: float) -> None:
        """`patience` is the seconds to wait for nodes that the cluster does not have."""
        super().__init__(key, reservations.IDLE)
        self.bundle = bundle
        self._job = job_id()
        self._transports: list[RayTransport] = []
        self._group = placement_group([bundle] * nodes, strategy="STRICT_SPREAD")
        try:
            self._await_resources(nodes, waiting, time.monotonic() + patience)
            self._start_agents(nodes, waiting)
        except BaseException as error:
            self.release()
            if isinstance(error, ray.exceptions.RayError):
                raise StartError(f"The ranks could not be started on the cluster: {error}") from None
            raise

    def _await_resources(self, nodes: int, waiting: Waiting, patient_until: float) -> None:
        ((kind, count),) = self.bundle.items()
        wanted = (
            f"{count:.0f} {kind}{'s' if count > 1 else ''} on {'one node' if nodes == 1 else f'each of {nodes} nodes'}"
        )
        while not self._group.wait(1):  # it takes whole seconds
            sizes = [each["Resources"].get(kind, 0) for each in ray.nodes() if each["Alive"]]
            has = f"The cluster's nodes have {', '.join(f'{size:.0f}' for size in sorted(sizes, reverse=True))}"
            fits = sum(size >= count for size in sizes) >= nodes
            if not fits and time.monotonic() > patient_until:
                raise ValueError(
                    f"This run needs {wanted}. {has}, so it can never start. Lower nprocs or nodes, or "
                    "pass autoscaling=True to RayCluster if the cluster adds nodes on demand."
                )
            free = ray.available_resources().get(kind, 0)
            waiting(f"Waiting for {wanted}. {has}, of which {free:.0f} in all are free.")

    def _start_agents(self, nodes: int, waiting: Waiting) -> None:
        needs = {"num_gpus": self.bundle.get("GPU", 0), "num_cpus": self.bundle.get("CPU", 0), "max_concurrency": 4}
        carrier: Any = ray.remote(carrier_class())
        actors = [
            carrier.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index), **needs).remote()
            for index in range(nodes)
        ]
        started = results([each.start.remote(handshake.BOOT).future() for each in actors], waiting)
        for actor, facts in zip(actors, started, strict=True):
            self._transports.append(transport := RayTransport(actor))
            name = f"{facts['host']} ({facts['address']}, {facts['node'][:8]})"
            self.nodes.append(Node(name, transport, self._explain, timeout=None))
        results([node.ready for node in self.nodes], waiting)
        for node, facts in zip(self.nodes, started, strict=True):
            cores = self.bundle.get("CPU")
            if cores is None:
                total = next(each["Resources"]["GPU"] for each in ray.nodes() if each["NodeID"] == facts["node"])
                cores = node.info.cores * self.bundle["GPU"] / total
            node.info, node.gpus = node.info._replace(address=facts["address"], cores=int(cores)), facts["gpus"]

    def _explain(self, node: Node, loss: Loss) -> str:
        why = self._transports[self.nodes.index(node)].fault or f"nbddp's agent there has ended. {loss.last_words}"
        return why.strip() if loss.had_started else f"The ranks could not be started on {node.name}: {why}"

    def fits(self, nodes: int, bundle: dict[str, float]) -> bool:
        """Runs side by side each reserve their own."""
        return not self.users and (len(self.nodes), self.bundle) == (nodes, bundle)

    def is_usable(self) -> bool:
        return super().is_usable() and self._job == job_id()

    def check(self) -> None:
        if self._job != job_id():
            for transport in self._transports:
                transport.fail("the connection to Ray was shut down")

    def release(self) -> None:
        super().release()
        if self._job == job_id():  # or the connection is gone, and Ray has released it
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(self._group)  # which ends its actors
