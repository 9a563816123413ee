"""The default process group."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbddp._compat import internals
from nbddp._devices import backends
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import transports
from nbddp._rank.distributed.stores import StoreSource, for_gloo

_init_process_group = dist.init_process_group  # torch's own, before patch_torch replaces them
_destroy_process_group = dist.destroy_process_group

_STORE_TIMEOUT = timedelta(minutes=30)
_PATIENCE = timedelta(days=1)


class World:
    def __init__(self, setup: messages.Setup, stores: StoreSource) -> None:
        self.rank = setup.rank
        self.size = setup.world_size
        self.take_options(setup)
        self._generation = 0
        self._counts: dict[str, int] = {}
        self._sends: Counter[str] = Counter()
        self._patient = False
        self.connections = transports.Connections()
        self._store = stores.open("groups", _STORE_TIMEOUT)
        self._store_for_gloo = for_gloo(self._store)
        self._store_port = stores.port

    def take_options(self, setup: messages.Setup) -> None:
        """For the groups that are started from now on."""
        self.backend = setup.backend
        self._timeout = None if setup.timeout is None else timedelta(seconds=setup.timeout)

    @property
    def store(self) -> dist.Store:
        """It outlasts the groups. Any thread may use it."""
        return self._store

    def start(self, backend: str | None = None, **options: Any) -> None:
        """Make the default group. Each one has keys of its own, or it would read its predecessor's."""
        assert context.current is not None
        self._generation += 1
        self._counts, self._patient = {}, False
        backend = self.backend = str(backend or self.backend).lower()
        if options.get("timeout") is None:
            options["timeout"] = self._timeout
        if options.get("device_id") is None:
            options.update(backends.group_options(backend, context.current.device))
        store = dist.PrefixStore(
            f"nbddp/{self._generation}", self._store_for_gloo if backend == "gloo" else self._store
        )
        with self.making_a_group(backend):
            _init_process_group(backend, store=store, rank=self.rank, world_size=self.size, **options)

    @contextlib.contextmanager
    def making_a_group(self, backend: object) -> Iterator[None]:
        with contextlib.ExitStack() as over_gloo:
            if (
                not backends.needs_own_device(str(backend)) or "gloo" in str(backend).lower()
            ):  # NCCL closes its own sockets when it is aborted
                over_gloo.enter_context(self.connections.noting())
                over_gloo.enter_context(transports.without_greeting())
            if str(backend).lower() == "gloo":
                over_gloo.enter_context(transports.without_preemption())
            yield

    def collectives(self) -> dict[str, int]:
        """How many collectives this rank has begun, in each group. Any thread may ask."""
        counts = self._counts  # kept, since the job may destroy its groups
        for group in _groups():
            if (count := internals.find(group, "_get_sequence_number_for_group")) is not None:
                with contextlib.suppress(RuntimeError):  # a backend that does not count
                    counts[self._key(group.group_name)] = count()
        return dict(counts)

    def note_send(self, group: dist.ProcessGroup) -> None:
        """Or a receive. gloo counts both as collectives, although the other ranks have no part in them."""
        self._sends[self._key(group.group_name)] += 1

    def sends(self) -> dict[str, int]:
        """How many of each group's `collectives` were sends or receives. Any thread may ask."""
        return {} if backends.needs_own_device(self.backend) else dict(self._sends)

    def _key(self, group_name: str) -> str:
        return f"{self._generation}/{group_name}"

    def inspect(self) -> messages.Inspection:
        """Any thread may ask."""
        pending, sizes, numbers = None, {}, {}
        with contextlib.suppress(TypeError, LookupError):  # another form of the record
            entries = backends.flight_record(self.backend)
            oldest = {
                self._key(entry["process_group"][0]): entry
                for entry in reversed(entries)
                if not entry.get("retired") and entry.get("state") != "completed"
            }
            names = {group: entry["profiling_name"].partition(":")[2].strip("_") for group, entry in oldest.items()}
            pending = names if entries else None
            sizes = {group: str(entry.get("input_sizes")) for group, entry in oldest.items()}
            counted = {group: entry for group, entry in oldest.items() if not entry.get("is_p2p")}
            numbers = {group: int(entry["collective_seq_id"]) for group, entry in counted.items()}
        return messages.Inspection(pending, sizes, numbers)

    def be_patient(self, patient: bool) -> None:
        """For a job that may stop at a prompt. A collective's timeout cannot be changed once it waits."""
        set_timeout = getattr(dist, "set_timeout", None) or internals.find(distributed_c10d, "_set_pg_timeout")
        if patient != self._patient and set_timeout is not None and dist.is_initialized():
            self._patient = patient
            usual = self._timeout or backends.default_timeout(self.backend)
            set_timeout(max(usual, _PATIENCE) if patient else usual)

    def unblock(self) -> None:
        """Make every collective in flight fail. The groups are useless afterwards. Any thread may call."""
        # All at once, since the abort of one communicator may wait for that of another.
        on_devices = (group for group in _groups() if backends.needs_own_device(_backend_of(group)))
        aborts = [threading.Thread(target=backends.abort, args=[group], daemon=True) for group in on_devices]
        for thread in aborts:
            thread.start()
        for thread in aborts:
            thread.join()
        self.connections.shut_down(except_port=self._store_port)

    def replace(self) -> None:
        """A new default group, in place of all groups. All ranks must call this."""
        self.end()
        self.start()

    def end(self) -> None:
        """Destroy all groups, without waiting for any other rank."""
        self.unblock()
        if dist.is_initialized():
            discard = backends.way_to_discard(self.backend) or _destroy_process_group
            discard(dist.group.WORLD)  # torch 2.6 takes no None for it


def _groups() -> list[Any]:
    default = dist.group.WORLD
    return list(internals.find(distributed_c10d, "_world.pg_names", [] if default is None else [default]))


def _backend_of(group: Any) -> str:
    with contextlib.suppress(ValueError):  # the job has just destroyed it
        return str(dist.get_backend(group))
    return "gloo"
