"""The one process of nbddp's on a node. It stands where the kernel stands on one machine, and imports no torch.

It talks over its standard input and output only. When that stream ends or falls silent, it ends its ranks and itself.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import psutil

from nbddp._cluster import fork_server, machine
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes import frames, host_files
from nbddp._cluster.nodes.agent_group import AgentGroup
from nbddp._cluster.nodes.byte_streams import BEATS_PER_TIMEOUT
from nbddp._cluster.nodes.chunk_cache import ChunkCache
from nbddp._cluster.nodes.spool import Spool
from nbddp._cluster.nodes.stream import Stream
from nbddp._compat import debug_log
from nbddp._devices import claims, vacancies
from nbddp._protocol import messages, sigterm
from nbddp._transfer.memory.segment import Segment

_FORGET_AFTER = 600.0  # idle seconds, after which the cached data is dropped
_LIST_GPUS = (
    "import json, sys; sys.path[:] = sys.argv[1:]; from nbddp._devices import visible; "
    "print(); print(json.dumps(visible.devices()))"
)


def main() -> NoReturn:
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # a library's print must not get into the stream
    for pipe in (reading, writing):
        frames.widen(pipe)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    debug_log.switch("agent")
    try:
        Agent(reading, writing).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Agent:
    def __init__(self, reading: int, writing: int) -> None:
        self._cache = ChunkCache()
        self._reader = frames.FrameReader(reading, lambda: not self._stream.has_ended)
        self._stream = Stream(self._reader, writing, self._cache)
        self._groups: dict[int, AgentGroup] = {}
        self._claims: dict[int, claims.Claim] = {}
        self._got_sigterm = False

    def serve(self) -> None:
        receiver = threading.Thread(target=self._receive, daemon=True)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        receiver.start()
        used_at = time.monotonic()
        while receiver.is_alive() and (sigterm.is_outlasted() or not self._got_sigterm):
            receiver.join(0.25)
            if self._got_sigterm and sigterm.is_outlasted():
                self._got_sigterm = False
                self._stream.send(wire.Terminating())
            self._cache.shrink()
            if self._groups:
                used_at = time.monotonic()
            elif time.monotonic() > used_at + _FORGET_AFTER:
                self._cache.clear()
        for group in list(self._groups.values()):
            group.close()
        if self._stream.spool is not None:
            self._stream.spool.remove()
        fork_server.end()

    def _receive(self) -> None:
        if not isinstance(error := self._stream.serve(self._hear), (EOFError, frames.Silence)):
            traceback.print_exception(error)

    def _hear(self, message: object, segment: Segment | None) -> None:
        match message:
            case wire.Deliver(group, rank, order):
                with segment or contextlib.nullcontext():
                    self._groups[group].send(rank, order, segment.fd if segment else None)
            case wire.OpenGroup():
                self._groups[message.group] = AgentGroup(message, self._stream, self._cache)
            case wire.CloseGroup(group) if group in self._groups:
                self._groups.pop(group).close()
            case wire.CloseGroup(group):  # an interrupt came before it was opened
                self._stream.send(wire.News(group, wire.Closed([])))
            case messages.Preload(modules):
                fork_server.preload(modules)
            case wire.ReleaseGpus(claim):
                self._claims.pop(claim, claims.Claim()).release()
            case wire.Question():
                threading.Thread(target=self._reply, args=[message, segment], daemon=True).start()

    def _reply(self, question: wire.Question, segment: Segment | None) -> None:
        try:
            value = self._answer(question.content, segment)
        except Exception as error:
            return self._stream.send(wire.Answer(question.number, None, error))
        if not isinstance(value, Segment):
            return self._stream.send(wire.Answer(question.number, value))
        with value:
            self._stream.send(wire.Answer(question.number, None), value.fd, lane=question.number)

    def _answer(self, question: object, segment: Segment | None) -> Any:
        match question:
            case wire.Greet():
                return self._greet(question)
            case wire.ReadClock():
                return time.time()
            case wire.ListGpus():
                fork_server.warm()  # a launch is about to follow, and both import torch
                return _gpus()
            case wire.ClaimGpus(number, least, most):
                with claims.turn():
                    found = vacancies.try_to_take(_gpus(), least, most, _process_name)
                if not isinstance(found, vacancies.Taken):
                    return wire.Busy(found)
                self._claims[number] = found.claim
                return found.names
            case wire.FileCall(function, arguments):
                return getattr(host_files, function)(*arguments, *([] if segment is None else [segment]))
        raise TypeError(f"an agent cannot answer {question!r}")

    def _greet(self, greeting: wire.Greet) -> wire.NodeInfo:
        signal.alarm(0)  # the bootstrap's
        stream, self._reader.patience = self._stream, greeting.timeout
        stream.beats_every = greeting.timeout and greeting.timeout / BEATS_PER_TIMEOUT
        stream.spool = None if greeting.spool is None else Spool.found(greeting.spool)
        stream.writes_to_spool = True
        if greeting.outlasts_sigterm:
            os.environ[sigterm.VARIABLE] = "1"
        fork_server.keeps_spares = True
        interfaces = [
            wire.Interface(name, each.address, each.netmask)
            for name, addresses in psutil.net_if_addrs().items()
            for each in addresses
            if each.family == socket.AF_INET and each.netmask
        ]
        granted = os.environ.get("SLURM_CPUS_ON_NODE", "")  # which a site need not enforce
        cores = min(machine.usable_cores(), int(granted) if granted.isdecimal() else sys.maxsize)
        return wire.NodeInfo(platform.node(), _address(), interfaces, cores, stream.spool is not None)


def _address() -> str | None:
    if len(connection := os.environ.get("SSH_CONNECTION", "").split()) == 4 and "SLURM_STEP_ID" not in os.environ:
        return connection[2]
    with contextlib.suppress(OSError):
        return socket.gethostbyname(platform.node())
    return None


@functools.cache
def _gpus() -> list[str]:
    """A child asks, since that needs torch."""
    child = subprocess.run([sys.executable, "-c", _LIST_GPUS, *sys.path], capture_output=True, text=True, check=False)
    if child.returncode:
        raise fork_server.StartError(f"torch does not load on {platform.node()}:\n{child.stderr[-2000:]}")
    return list(json.loads(child.stdout.splitlines()[-1]))


def _process_name(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return f"process {pid} ({psutil.Process(pid).name()}, of {psutil.Process(pid).username()})"
    return f"process {pid}"
