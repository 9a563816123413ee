"""The key-value stores through which a group's ranks find each other. No other user can reach them.

On one machine a store is a file in the group's private folder. On several it is served by rank 0.
"""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from nbddp._protocol import messages
from nbddp._rank.distributed.network_store import NetworkStore, StoreServer


class StoreSource(Protocol):
    port: int | None  # of a store that nbddp serves

    def open(self, name: str, timeout: timedelta) -> dist.Store: ...


class _FileStore(dist.FileStore):
    """Unlike torch's own class, it takes attributes."""


class Stores:
    def __init__(self, setup: messages.Setup, listener_fd: int | None, scratch: str) -> None:
        """Rank 0 of several nodes has a `listener_fd`."""
        self._address, self._secret, self._scratch = setup.store_address, setup.secret, scratch
        self.port = None if self._address is None else self._address[1]
        if listener_fd is not None:
            os.set_inheritable(listener_fd, False)
            StoreServer(socket.socket(fileno=listener_fd), setup.secret)
        self._clients: list[NetworkStore] = []  # torch keeps only the C++ half of each alive

    def open(self, name: str, timeout: timedelta) -> dist.Store:
        """A new client of the store that has this name in all ranks."""
        store: dist.Store
        if self._address is None:
            store = _FileStore(os.path.join(self._scratch, f"{name}.store"), -1)  # -1: the folder's owner removes it
        else:
            self._clients.append(store := NetworkStore(self._address, self._secret, name))
        store.set_timeout(timeout)
        return store
