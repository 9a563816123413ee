"""A `dist.Store` for ranks on several nodes, which serves only those who have the run's secret.

torch's TCPStore serves anyone. Here rank 0 keeps the keys in torch's HashStore, a connection begins with
multiprocessing's challenge in both directions, and each message is signed.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
from collections import defaultdict
from datetime import timedelta
from multiprocessing import AuthenticationError, connection
from typing import Any

import torch.distributed as dist

from nbddp._security import signing

_CHALLENGE_WAIT = 60  # seconds, after which a connection that has not answered is dropped


class StoreServer:
    """Serves from threads, until the process ends."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._listener, self._secret = listener, secret
        self._stores: defaultdict[str, Any] = defaultdict(dist.HashStore)
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, name="nbddp-store", daemon=True).start()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                peer, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[peer], name="nbddp-store", daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, until silent connections are dropped
                time.sleep(0.1)

    def _serve(self, peer: socket.socket) -> None:
        # Before Python 3.12, a malformed challenge fails an assertion.
        with contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError), peer, _wrap(peer) as client:
            _limit_reads(peer, _CHALLENGE_WAIT)
            connection.deliver_challenge(client, self._secret)
            connection.answer_challenge(client, self._secret)
            _limit_reads(peer, 0)
            while True:
                client.send_bytes(signing.dumps(self._answer(*signing.loads(client.recv_bytes(), "a store's client"))))

    def _answer(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            store = self._stores[name]
        try:
            return getattr(store, method)(*arguments)
        except Exception as error:
            return dist.DistStoreError(str(error))


def _wrap(peer: socket.socket) -> connection.Connection[Any, Any]:
    peer.setblocking(True)  # whatever socket.setdefaulttimeout says
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.Connection(os.dup(peer.fileno()))


def _limit_reads(peer: socket.socket, seconds: int) -> None:
    """0 is no limit. A `Connection` reads the descriptor itself, so Python's own timeout would not count."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


class NetworkStore(dist.Store):
    """A client. Any thread may use it, as NCCL's do, and so may a forked child. Each `name` has keys of its own."""

    def __init__(self, address: tuple[str, int], secret: bytes, name: str) -> None:
        super().__init__()
        self._address, self._secret, self._name = address, secret, name
        self._idle: defaultdict[int, list[connection.Connection[Any, Any]]] = defaultdict(list)  # by process id

    def _connect(self) -> connection.Connection[Any, Any]:
        with socket.create_connection(self._address, None) as peer:
            server = _wrap(peer)
        connection.answer_challenge(server, self._secret)
        connection.deliver_challenge(server, self._secret)
        return server

    def _call(self, method: str, *arguments: Any) -> Any:
        """A connection is kept only after a whole exchange, so an interrupt leaves no answer for the next call."""
        idle, server = self._idle[os.getpid()], None
        with contextlib.suppress(IndexError):
            server = idle.pop()
        try:
            server = server or self._connect()
            server.send_bytes(signing.dumps((self._name, method, arguments)))
            answer = signing.loads(server.recv_bytes(), "the store")
        except (ConnectionError, EOFError) as error:
            raise dist.DistNetworkError(f"Connection closed by peer: rank 0's store is gone ({error!r}).") from None
        idle.append(server)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def set(self, key: str, value: Any) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> Any:
        return self.multi_get([key])[0]

    def add(self, key: str, value: int) -> Any:
        return self._call("add", key, value)

    def append(self, key: str, value: Any) -> None:
        self._call("append", key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> Any:
        return self._call("compare_set", key, expected_value, desired_value)

    def multi_get(self, keys: list[str]) -> Any:
        self.wait(keys)  # with this client's timeout
        return self._call("multi_get", keys)

    def multi_set(self, keys: list[str], values: list[Any]) -> None:
        self._call("multi_set", keys, values)

    def check(self, keys: list[str]) -> Any:
        return self._call("check", keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._call("wait", keys, self.timeout if timeout is None else timeout)  # type: ignore[attr-defined]

    def delete_key(self, key: str) -> Any:
        return self._call("delete_key", key)

    def num_keys(self) -> Any:
        return self._call("num_keys")

    def list_keys(self) -> Any:
        return self._call("list_keys")

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> NetworkStore:
        return self

    # torch's C++ looks for these two under its own names.
    deleteKey, getNumKeys = delete_key, num_keys
