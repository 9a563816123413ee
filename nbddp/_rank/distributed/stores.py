"""The key-value stores through which a group's ranks find each other. No other user can reach them.

On one machine a store is a file in the group's private folder. On several it is served by rank 0.
"""

from __future__ import annotations

import os
import socket
import time
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from nbddp._protocol import messages
from nbddp._rank.distributed.network_store import NetworkStore, StoreServer

_SHORT_WAIT = 0.05  # seconds


class StoreSource(Protocol):
    port: int | None  # of a store that nbddp serves

    def open(self, name: str, timeout: timedelta) -> dist.Store: ...


class _FileStore(dist.FileStore):
    """Unlike torch's own class, it takes attributes."""


class _Prompt(dist.Store):
    """A FileStore looks for a key every 10 ms, which is a sixth of a launch. This looks more often at first."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> Any:
        return self._store.compare_set(key, expected_value, desired_value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(key)

    def num_keys(self) -> int:
        return self._store.num_keys()

    def list_keys(self) -> Any:
        return self._store.list_keys()

    deleteKey, getNumKeys = delete_key, num_keys  # as torch's C++ names them

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + _SHORT_WAIT
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.0002)
        self._store.wait(keys, self.timeout if timeout is None else timeout)  # type: ignore[attr-defined]

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._store.get(key)

    def clone(self) -> dist.Store:
        return self


def for_gloo(store: dist.Store) -> dist.Store:
    """Keep the result, since torch holds only its C++ half. It is not for NCCL, whose threads would need the GIL."""
    if not isinstance(store, _FileStore):
        return store
    prompt = _Prompt(store)
    prompt.set_timeout(store.timeout)  # type: ignore[attr-defined]
    return prompt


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
