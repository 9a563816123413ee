"""A placement group with one actor on each of its nodes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nbddp._cluster.base import Waiting
from nbddp._cluster.fork_server import StartError


def _agent_class() -> Any:
    """Made here, so that it travels by value and can report on a node that has another nbddp, or none."""

    class Agent:
        def facts(self) -> dict[str, Any]:
            import hashlib
            import importlib.metadata
            import importlib.util
            import pathlib
            import platform

            versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
            for name in ("torch", "nbddp"):
                try:
                    versions[name] = importlib.metadata.version(name).partition("+")[0]
                except importlib.metadata.PackageNotFoundError:
                    versions[name] = "none"
            if (spec := importlib.util.find_spec("nbddp")) is not None and spec.origin:
                sources = b"".join(path.read_bytes() for path in sorted(pathlib.Path(spec.origin).parent.rglob("*.py")))
                versions["nbddp"] = f"{versions['nbddp']} (source {hashlib.sha256(sources).hexdigest()[:8]})"
            return {"versions": versions, "host": platform.node()}

        def join(self) -> tuple[str, str]:
            from nbddp._cluster.ray.ray_node import Node

            self.node = Node()
            return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

        def clock(self) -> float:
            return time.time()

        def call(self, name: str, *arguments: Any) -> Any:
            return getattr(self.node, name)(*arguments)

    return Agent


def results(references: Sequence[Any], waiting: Waiting) -> list[Any]:
    while ray.wait(list(references), num_returns=len(references), timeout=0.1)[1]:
        waiting(None)
    return list(ray.get(list(references)))


def job_id() -> str | None:
    return ray.get_runtime_context().get_job_id() if ray.is_initialized() else None


class Reservation:
    def __init__(self, nodes: int, bundle: dict[str, float], waiting: Waiting, *, patience: float) -> None:
        """`patience` is the seconds to wait for nodes that the cluster does not have."""
        self.bundle = bundle
        self.job = job_id()
        self.agents: list[Any] = []
        self._group = placement_group([bundle] * nodes, strategy="STRICT_SPREAD")
        try:
            self._await_resources(nodes, waiting, time.monotonic() + patience)
            self._start_agents(nodes, waiting)
        except BaseException:
            self.release()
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
        agent = _agent_class()
        needs = {"num_gpus": self.bundle.get("GPU", 0), "num_cpus": self.bundle.get("CPU", 0), "max_concurrency": 8}
        actor: Any = ray.remote(agent)
        for index in range(nodes):
            where = PlacementGroupSchedulingStrategy(self._group, index)
            self.agents.append(actor.options(scheduling_strategy=where, **needs).remote())
        ours = {**agent().facts()["versions"], "torch": torch.__version__.partition("+")[0]}
        facts = results([each.facts.remote() for each in self.agents], waiting)
        for theirs in facts:
            if other := [
                f"{name} {version} where the notebook has {ours[name]}"
                for name, version in theirs["versions"].items()
                if version != ours[name]
            ]:
                raise StartError(
                    f"The node {theirs['host']} has {', and '.join(other)}. Install the same on all nodes."
                )
        joined = results([each.join.remote() for each in self.agents], waiting)
        self.addresses = [address for _, address in joined]
        self.names = [
            f"{each['host']} ({address}, {node[:8]})" for each, (node, address) in zip(facts, joined, strict=True)
        ]
        self.clock_errors = [self._clock_error(each) for each in self.agents]

    @staticmethod
    def _clock_error(agent: Any) -> float:
        """Which rank failed first is told by the nodes' clocks."""
        before, theirs = time.time(), ray.get(agent.clock.remote())
        return float(theirs - (before + time.time()) / 2)

    def release(self) -> None:
        if self.job == job_id():  # or the connection is gone, and Ray has released it
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(self._group)  # which ends its actors
