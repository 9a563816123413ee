"""`RayCluster`. Ray itself is imported when a run needs it."""

from __future__ import annotations

import concurrent.futures
import importlib.util
import logging
import math
import os
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from nbddp._cluster.base import Request, Waiting
from nbddp._cluster.nodes import reservations
from nbddp._cluster.nodes.remote_cluster import Place, RemoteCluster, Share, TrialPlace, check_nodes
from nbddp._compat import interruptible

_KEY = "ray"  # of all its reservations
_REPLACEMENT_WAIT = 600.0  # seconds for a node to take the place of one that died
_ADVICE = "Check the address, and that `ray status` works from this machine."
_REACHING, _CONNECTING = 3.0, 20.0


class RayCluster(RemoteCluster):
    """An existing Ray cluster to run on: `notebook_launch(fn, nprocs=4, cluster=RayCluster(address, nodes=2))`.

    In a cell it is `%%ddp 4 --cluster NAME`, with the name of the variable that holds it. `nprocs` is per node.
    The nodes stay reserved for ten minutes after a run, so that the next starts at once; `close()` frees them now.

    address: as for `ray.init`, such as "10.0.0.1:6379". Default: $RAY_ADDRESS, or the cluster that this machine
        belongs to. A connection that `ray.init` has already made is used instead, and left open.
    nodes: how many machines to run on.
    autoscaling: wait for the cluster to add the nodes that it lacks. By default that is an error at once.
    """

    __module__ = "nbddp"

    def __init__(self, address: str | None = None, nodes: int = 1, *, autoscaling: bool = False) -> None:
        if address is not None and (not isinstance(address, str) or address in ("", "local")):
            raise TypeError(f'address must be that of a running Ray cluster, such as "10.0.0.1:6379", not {address!r}.')
        check_nodes(nodes)
        if not isinstance(autoscaling, bool):
            raise TypeError(f"autoscaling must be True or False, not {autoscaling!r}.")
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError(
                "RayCluster needs Ray: install nbddp with its extra [ray], or pip install ray.", name="ray"
            )
        self.address, self.nodes, self._autoscaling = address, nodes, autoscaling

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayCluster) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.address, self.nodes))

    def __repr__(self) -> str:
        return f"RayCluster({self.address!r}, nodes={self.nodes})"

    def close(self) -> None:
        """Free the nodes that are kept for the next run. Ranks that are up keep theirs. It stays usable."""
        _release_idle()

    def _where(self, node: int | None = None) -> str:
        return f"{self.nodes} Ray node{'s' if self.nodes > 1 else ''}"

    def _gpus_per_node(self) -> int:
        alive = [int(each["Resources"].get("GPU", 0)) for each in _connect(self.address).nodes() if each["Alive"]]
        return min(sorted(filter(None, alive))[-self.nodes :], default=0)

    def _for_another_process(self) -> RayCluster:
        self.close()
        is_client = "://" in (self.address or os.environ.get("RAY_ADDRESS", ""))
        address = self.address if is_client else _connect(self.address).get_runtime_context().gcs_address
        return RayCluster(address, self.nodes, autoscaling=self._autoscaling)

    def _for_trials(self, nprocs: int, gpus: int | None, most: int | None, count: int) -> list[TrialPlace]:
        """Each trial reserves its own, so Ray chooses the node."""
        kind = "CPU" if gpus is None else "GPU"
        fits = sorted(
            int(each["Resources"].get(kind, 0)) // nprocs for each in _connect(self.address).nodes() if each["Alive"]
        )
        to_come = max(0, self.nodes - len(fits)) * max(fits, default=1) if self._autoscaling else 0
        place = TrialPlace(Share(RayCluster(self.address, autoscaling=self._autoscaling), None), 0, 1)
        return [place] * min(count, most or max(1, sum(fits[-self.nodes :]) + to_come))

    def _reserve(self, request: Request, waiting: Waiting, node: int | None) -> list[Place]:
        _connect(self.address)
        from nbddp._cluster.ray.ray_reservation import RayReservation

        bundle = {"GPU": float(len(request.gpus))} if request.gpus else {"CPU": float(request.nprocs)}
        held = reservations.reuse(RayReservation, _KEY, lambda each: each.fits(self.nodes, bundle))
        if held is None:
            patience = math.inf if self._autoscaling else _REPLACEMENT_WAIT if request.is_restart else 0.0
            held = reservations.add(RayReservation(_KEY, self.nodes, bundle, waiting, patience=patience))
        return [(held, each) for each in held.nodes]


def _release_idle() -> None:
    reservations.retire(lambda each: each.key == _KEY and not each.users)


_own_connection: dict[str, str | None] = {}  # if nbddp made it: the address that was given, by Ray's job


def _leave_for(ray: Any, address: str | None) -> None:
    """A process has one connection to Ray. One that the user made is theirs, and is used whatever the address."""
    context = ray.get_runtime_context()
    given = _own_connection.get(context.get_job_id(), address)
    if address in (None, "auto", given) or ("://" not in str(address) and address == context.gcs_address):
        return
    if any(each.key == _KEY and each.users for each in reservations.held(reservations.Reservation)):
        raise RuntimeError(
            f"Ranks are up on the cluster at {given}, and a kernel can use one cluster at a time. End them with "
            f"`%ddp stop` or run.stop() before using {address}."
        )
    _check_reach(str(address))
    _release_idle()
    ray.shutdown()


def _check_reach(address: str) -> None:
    """Ray would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or (10001 if parts.scheme else 6379)), _REACHING).close()
    except (OSError, ValueError) as error:
        raise ConnectionError(f"No Ray cluster can be reached at {address}: {error}. {_ADVICE}") from None


def _connect(address: str | None) -> Any:
    # Under `uv run`, Ray would upload the notebook's whole folder. It reads this as it is imported.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        _leave_for(ray, address)
    if ray.is_initialized():
        return ray
    address = os.environ.get("RAY_ADDRESS") or "auto" if address in (None, "auto") else address
    if address != "auto":
        _check_reach(str(address))

    connected: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def connect() -> None:
        try:
            connected.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except BaseException as error:
            connected.set_exception(error)

    # In a thread, Ray also leaves the kernel's signal handlers alone.
    threading.Thread(target=connect, name="nbddp-ray-init", daemon=True).start()
    try:
        interruptible.result(connected, _CONNECTING)
    except TimeoutError:
        raise ConnectionError(
            f"{address} did not answer as a Ray cluster within {_CONNECTING:.0f} s. {_ADVICE}"
        ) from None
    _own_connection[ray.get_runtime_context().get_job_id()] = address
    return ray
