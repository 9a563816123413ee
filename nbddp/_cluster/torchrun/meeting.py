"""Gives each of torchrun's processes a channel to the supervisor, which is in rank 0's.

    a process ── Unix socket ──> its node's first process ══ Stream over TCP ══> rank 0's process

Anyone can write to torchrun's store. So a Unix socket is looked for only in this user's private folder, and rank 0's
TCP address comes signed with the user's secret, which both ends then prove that they have.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError, connection
from typing import NamedTuple

from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes.chunk_cache import ChunkCache
from nbddp._cluster.nodes.frames import FrameReader
from nbddp._cluster.nodes.stream import Stream
from nbddp._cluster.torchrun import membership
from nbddp._cluster.torchrun.membership import Member
from nbddp._protocol.channel import Channel
from nbddp._security import private_folders, user_secret
from nbddp._transfer.memory.segment import Segment

_SAY_AFTER, _PATIENCE = 60.0, 1800.0  # seconds
_CHALLENGE_WAIT = 20
_NUMBER = struct.Struct("!I")


class Meeting(NamedTuple):
    own: Channel  # this process's end
    ranks: dict[int, Channel]  # in rank 0's process, the supervisor's ends


@contextlib.contextmanager
def meet(member: Member, launch: int) -> Iterator[Meeting]:
    """All processes call this for their launch of that number."""
    with contextlib.ExitStack() as afterwards:
        if member.local_rank:
            own, ranks = _join_the_node(member, launch), {}
        else:
            ranks, own = _gather_the_node(member, launch), Channel.from_fd((pair := Channel.pair())[1])
            ranks[member.rank] = pair[0]
            if member.rank:
                afterwards.callback(_join_rank_zero(member, launch, ranks).wait)
                ranks = {}
            elif member.nodes > 1:
                ranks.update(_gather_the_nodes(member, launch))
        for channel in (own, *ranks.values()):
            afterwards.callback(channel.close)
        yield Meeting(own, ranks)


def _waiting(whom: str) -> Iterator[None]:
    """Goes on for as long as it makes sense to wait."""
    since, has_said = time.monotonic(), False
    advice = "Under torchrun every process must make the same launches, in the same order."
    while (waited := time.monotonic() - since) < _PATIENCE:
        if waited > _SAY_AFTER and not has_said:
            has_said = True
            print(f"nbddp: Waiting for {whom} to launch too. {advice}", file=sys.stderr)
        yield
    raise StartError(f"{_PATIENCE / 60:.0f} minutes have passed, and {whom} did not launch. {advice}")


def _published(member: Member, key: str, whom: str) -> str:
    store = membership.store(member)
    for _ in _waiting(whom):  # the store's own wait cannot be interrupted
        if store.check([key]):
            break
        time.sleep(0.01)
    return store.get(key).decode()


def _arrivals(listener: socket.socket, whom: str) -> Iterator[socket.socket]:
    listener.settimeout(0.5)
    for _ in _waiting(whom):
        with contextlib.suppress(TimeoutError):
            peer = listener.accept()[0]
            peer.setblocking(True)
            yield peer


def _socket_path(token: int) -> str:
    return str(private_folders.runtime() / f"torchrun-{token:x}")


def _gather_the_node(member: Member, launch: int) -> dict[int, Channel]:
    found: dict[int, Channel] = {}
    if member.local_size == 1:
        return found
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as afterwards:
        listener.bind(path := _socket_path(token := secrets.randbits(48)))
        afterwards.callback(os.unlink, path)
        listener.listen(member.local_size)
        membership.store(member).set(f"{launch}/node{member.node}", str(token))
        for peer in _arrivals(listener, "this node's other processes"):
            (rank,) = _NUMBER.unpack(peer.recv(_NUMBER.size, socket.MSG_WAITALL))
            found[rank] = Channel(peer)
            if len(found) == member.local_size - 1:
                break
    return found


def _join_the_node(member: Member, launch: int) -> Channel:
    token = _published(member, f"{launch}/node{member.node}", f"rank {member.rank - member.local_rank}")
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(_socket_path(int(token)))
    peer.sendall(_NUMBER.pack(member.rank))
    return Channel(peer)


def _signature(launch: int, host: str, port: int) -> str:
    facts = json.dumps([os.environ["TORCHELASTIC_RUN_ID"], launch, host, port])
    return hmac.new(user_secret.get(), facts.encode(), "sha256").hexdigest()


def _gather_the_nodes(member: Member, launch: int) -> dict[int, Channel]:
    # torchrun's MASTER_ADDR names rank 0's node.
    family, _, _, _, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], 0, type=socket.SOCK_STREAM)[0]
    # A machine's own name often leads to loopback there, and to its real address from elsewhere.
    is_a_name = str(address[0]) != os.environ["MASTER_ADDR"] and os.environ["MASTER_ADDR"] != "localhost"
    found: dict[int, Channel] = {}
    with socket.create_server(("" if is_a_name else str(address[0]), 0), family=family) as listener:
        host, port = os.environ["MASTER_ADDR"], listener.getsockname()[1]
        membership.store(member).set(f"{launch}/address", json.dumps([host, port, _signature(launch, host, port)]))
        for peer in _arrivals(listener, "the other nodes"):
            try:
                _prove_the_secret(peer, goes_first=True)
            except (OSError, EOFError, AuthenticationError, AssertionError):  # it is none of ours
                peer.close()
                continue
            (first,) = _NUMBER.unpack(peer.recv(_NUMBER.size, socket.MSG_WAITALL))
            pairs = {rank: Channel.pair() for rank in range(first, first + member.local_size)}
            _Bridge(peer, {rank: Channel.from_fd(pair[1]) for rank, pair in pairs.items()}, None)
            found.update({rank: pair[0] for rank, pair in pairs.items()})
            if len(found) == member.size - member.local_size:
                break
    return found


def _join_rank_zero(member: Member, launch: int, ranks: dict[int, Channel]) -> _Bridge:
    host, port, signature = json.loads(_published(member, f"{launch}/address", "rank 0"))
    if not hmac.compare_digest(signature, _signature(launch, host, port)):
        raise StartError(
            f"This node and rank 0's have different secrets. If they share no home folder, set {user_secret.VARIABLE} "
            "to the same long, random text on all nodes."
        )
    peer = socket.create_connection((host, port), None)
    _prove_the_secret(peer, goes_first=False)
    peer.sendall(_NUMBER.pack(member.rank))
    return _Bridge(peer, ranks, ChunkCache())


def _prove_the_secret(peer: socket.socket, *, goes_first: bool) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    steps = [connection.deliver_challenge, connection.answer_challenge]
    with connection.Connection(os.dup(peer.fileno())) as other:
        # A `Connection` reads the descriptor itself, so Python's own timeout would not count.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _CHALLENGE_WAIT * goes_first, 0))
        for step in steps if goes_first else reversed(steps):
            step(other, user_secret.get())
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))


class _Bridge:
    """Passes the messages of one node's ranks between their channels and a TCP connection. Each end has one."""

    def __init__(self, peer: socket.socket, channels: dict[int, Channel], cache: ChunkCache | None) -> None:
        self._peer, self._channels, self._cache = peer, channels, cache
        self._stream: Stream = Stream(FrameReader(peer.fileno(), self._is_open), os.dup(peer.fileno()), cache)
        self._serving = threading.Thread(target=self._serve, name="nbddp-bridge", daemon=True)
        self._serving.start()
        for rank in channels:
            threading.Thread(target=self._send_on, args=[rank], name="nbddp-bridge", daemon=True).start()

    def _is_open(self) -> bool:
        # Rank 0's end hangs up, once it has heard of all the node's ranks that they are done.
        return not self._stream.has_ended and (self._cache is not None or bool(self._channels))

    def wait(self) -> None:
        """Until the node's other ranks have all that was meant for them."""
        self._serving.join()

    def _serve(self) -> None:
        with self._peer:
            self._stream.serve(self._deliver)
            with contextlib.suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
        for rank in list(self._channels):
            self._hang_up(rank)
        if self._cache is not None:
            self._cache.clear()

    def _deliver(self, letter: tuple[int, object], segment: Segment | None) -> None:
        rank, message = letter
        with segment or contextlib.nullcontext():
            if message is None:
                self._hang_up(rank)
            elif (channel := self._channels.get(rank)) is not None and not channel.ended:
                channel.send(message, [segment.fd] if segment else ())

    def _hang_up(self, rank: int) -> None:
        if (channel := self._channels.pop(rank, None)) is not None:
            with contextlib.suppress(OSError):  # it is closed already
                channel.stop_writing()

    def _send_on(self, rank: int) -> None:
        with contextlib.closing(channel := self._channels[rank]):
            while (received := channel.receive()) is not None:
                message, fds = received
                self._stream.send((rank, message), next(iter(fds), None), lane=rank)
                for fd in fds:
                    os.close(fd)
            self._stream.send((rank, None), lane=rank)
