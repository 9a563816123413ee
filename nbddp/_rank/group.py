"""The default process group, and the store through which its ranks find each other."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nbddp._protocol import messages
from nbddp._rank import context

_init_process_group = dist.init_process_group  # torch's own, before patch_torch replaces it

_STORE_TIMEOUT = timedelta(minutes=30)


class World:
    def __init__(self, setup: messages.Setup, listener_fd: int | None) -> None:
        self.rank = setup.rank
        self.size = setup.world_size
        self.backend = setup.backend
        self._timeout = None if setup.timeout is None else timedelta(seconds=setup.timeout)
        self._generation = 0
        # Left to itself the store would listen on every interface, so rank 0 is handed a bound socket.
        self._store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=listener_fd is not None,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener_fd,
        )

    def start(self, backend: str | None = None, **options: Any) -> None:
        """Make the default group. Each one has keys of its own, or it would read its predecessor's."""
        assert context.current is not None
        self._generation += 1
        backend = backend or self.backend
        if options.get("timeout") is None:
            options["timeout"] = self._timeout
        if backend == "nccl" and options.get("device_id") is None and context.current.device.type == "cuda":
            options["device_id"] = context.current.device
        store = dist.PrefixStore(f"nbddp/{self._generation}", self._store)
        _init_process_group(backend, store=store, rank=self.rank, world_size=self.size, **options)


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """The store asks DNS for the name of ::ffff:127.0.0.1, for a log line. Offline, that stalls and warns."""
    configure = getattr(ctypes.CDLL(None), "__nss_configure_lookup", None)  # glibc's
    try:
        sources = re.search(rb"^hosts:([^#\n]+)", Path("/etc/nsswitch.conf").read_bytes(), re.MULTILINE)
    except OSError:
        sources = None
    if configure is None or os.environ["MASTER_ADDR"] != "127.0.0.1":
        yield
        return
    configure(b"hosts", b"files")
    try:
        yield
    finally:
        configure(b"hosts", sources[1].strip() if sources else b"files dns")
