"""`RayCluster`. Ray itself is imported when a run needs it."""

from __future__ import annotations

import concurrent.futures
import importlib.util
import logging
import math
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from nbddp._cluster.base import Ranks, Request, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._compat import interruptible

if TYPE_CHECKING:
    from nbddp._cluster.ray.ray_reservation import Reservation

_IDLE = 600.0  # seconds for which the nodes stay reserved after a run
_REPLACEMENT_WAIT = 600.0  # for a node to take the place of one that died
_ADVICE = "Check the address, and that `ray status` works from this machine."
_REACHING, _CONNECTING = 3.0, 20.0


class RayCluster:
    """An existing Ray cluster to run on: `notebook_launch(fn, nprocs=4, cluster=RayCluster(address, nodes=2))`.

    In a cell it is `%%ddp 4 --cluster NAME`, with the name of the variable that holds it. `nprocs` is per node.
    The nodes stay reserved for ten minutes after a run, so that the next starts at once; `close()` frees them now.

    address: as for `ray.init`, such as "10.0.0.1:6379". Default: $RAY_ADDRESS, or the cluster that this machine
        belongs to. A connection that `ray.init` has already made is used instead, and left open.
    nodes: how many machines to run on.
    autoscaling: wait for the cluster to add the nodes that it lacks. By default that is an error at once.
    """

    __module__ = "nbddp"
    _is_this_machine = False

    def __init__(self, address: str | None = None, nodes: int = 1, *, autoscaling: bool = False) -> None:
        if address is not None and (not isinstance(address, str) or address in ("", "local")):
            raise TypeError(f'address must be that of a running Ray cluster, such as "10.0.0.1:6379", not {address!r}.')
        if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
            raise ValueError(f"nodes must be a whole number, at least 1, not {nodes!r}.")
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
        _idle.clear()

    def _gpus_per_node(self) -> int:
        alive = [int(each["Resources"].get("GPU", 0)) for each in _connect(self.address).nodes() if each["Alive"]]
        return min(sorted(filter(None, alive))[-self.nodes :], default=0)

    def _for_another_process(self) -> RayCluster:
        self.close()
        is_client = "://" in (self.address or os.environ.get("RAY_ADDRESS", ""))
        address = self.address if is_client else _connect(self.address).get_runtime_context().gcs_address
        return RayCluster(address, self.nodes, autoscaling=self._autoscaling)

    def _for_trials(self, nprocs: int, *, on_gpus: bool) -> tuple[RayCluster, int]:
        """A place for one trial, which is on one node, and how many fit on `nodes` of them."""
        kind = "GPU" if on_gpus else "CPU"
        fits = sorted(
            int(each["Resources"].get(kind, 0)) // nprocs for each in _connect(self.address).nodes() if each["Alive"]
        )
        to_come = max(0, self.nodes - len(fits)) * max(fits, default=1) if self._autoscaling else 0
        return RayCluster(self.address, autoscaling=self._autoscaling), sum(fits[-self.nodes :]) + to_come

    def _start(self, request: Request, waiting: Waiting) -> Ranks:
        ray = _connect(self.address)
        from nbddp._cluster.ray.ray_ranks import RayRanks
        from nbddp._cluster.ray.ray_reservation import Reservation, job_id

        bundle = {"GPU": float(len(request.gpus))} if request.gpus else {"CPU": float(request.nprocs)}
        kept = _idle.take(lambda each: (each.bundle, each.job, len(each.agents)) == (bundle, job_id(), self.nodes))
        patience = math.inf if self._autoscaling else _REPLACEMENT_WAIT if request.is_restart else 0.0
        reservation = kept or Reservation(self.nodes, bundle, waiting, patience=patience)
        try:
            _groups.add(
                ranks := RayRanks(reservation, request._replace(inherited={}), waiting, lambda: _idle.put(reservation))
            )
            return ranks
        except BaseException as error:
            reservation.release()
            if not isinstance(error, ray.exceptions.RayError):
                raise
            if kept is None:
                raise StartError(f"The ranks could not be started on the cluster: {error}") from None
        return self._start(request, waiting)  # a node went away while it was kept


class _Idle:
    """The reservations that no run is using. There are several only after runs side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Reservation, threading.Timer] = {}

    def take(self, fits: Callable[[Reservation], bool]) -> Reservation | None:
        """If none fits, all are released, since they may hold what is needed."""
        with self._lock:
            if (found := next(filter(fits, self._kept), None)) is not None:
                self._kept.pop(found).cancel()
                return found
            others = list(self._kept)
        for each in others:
            self._release(each)
        return None

    def clear(self) -> None:
        self.take(lambda _: False)

    def put(self, reservation: Reservation) -> None:
        timer = threading.Timer(_IDLE, self._release, [reservation])
        timer.daemon = True
        with self._lock:
            self._kept[reservation] = timer
        timer.start()

    def _release(self, reservation: Reservation) -> None:
        with self._lock:
            timer = self._kept.pop(reservation, None)
        if timer is not None:
            timer.cancel()
            reservation.release()


# One for the kernel and not for each RayCluster, so that one made anew for each launch neither waits nor starts cold.
_idle = _Idle()
_groups: weakref.WeakSet[Any] = weakref.WeakSet()
_own_connection: dict[str, str | None] = {}  # if nbddp made it: the address that was given, by Ray's job


def _leave_for(ray: Any, address: str | None) -> None:
    """A process has one connection to Ray. One that the user made is theirs, and is used whatever the address."""
    context = ray.get_runtime_context()
    given = _own_connection.get(context.get_job_id(), address)
    if address in (None, "auto", given) or ("://" not in str(address) and address == context.gcs_address):
        return
    if any(group.alive for group in _groups):
        raise RuntimeError(
            f"Ranks are up on the cluster at {given}, and a kernel can use one cluster at a time. End them with "
            f"`%ddp stop` or run.stop() before using {address}."
        )
    _check_reach(str(address))
    _idle.clear()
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
