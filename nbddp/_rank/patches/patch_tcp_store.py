"""A patch to torch's TCPStore, in ranks only.

Under torchrun, a store that anyone can reach listens on MASTER_PORT, and code may open it, as `env://` does. Here
nothing listens there, and such code gets a store that only the ranks can reach.
"""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbddp._rank.distributed.stores import Stores

_TIMEOUT = timedelta(minutes=5)  # TCPStore's default


def install(stores: Stores) -> None:
    address, master_port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = {address, "localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname()}
    allocate = dist.TCPStore.__new__

    # In `__new__`, since the class may have been imported under any name.
    def new(
        cls: type[dist.TCPStore],
        /,
        host_name: str | None = None,
        port: int | None = None,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = _TIMEOUT,
        *_: Any,
        **__: Any,
    ) -> Any:
        if cls is not dist.TCPStore or port != master_port or host_name not in hosts:
            return allocate(cls)
        store = stores.open("master-port", timeout)
        vars(store).update(host=host_name, port=port, libuvBackend=False)
        return store

    dist.TCPStore.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
