"""A rank that lives in a script's own process, as under torchrun, and that is a rank only while a launch goes on.

It runs the same job as a forked rank, on copies that come in the supervisor's segment. Its patches stay in the process,
and do nothing between launches. All else that a job changes of the process is put back.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from nbddp._compat import internals
from nbddp._devices import accelerator, flags, random_streams
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel, Received
from nbddp._rank import context, failure, imports, setup
from nbddp._rank.distributed.group import World
from nbddp._rank.link import Link
from nbddp._rank.main import Rank
from nbddp._rank.patches import frameworks
from nbddp._storage import disk
from nbddp._transfer.state import settings
from nbddp._transfer.table.object_table import ObjectTable

_resident: _Resident | None = None


def attend(channel: Channel, store: dist.Store, on_signal: Callable[[], object]) -> bool:
    """Be a rank of the launch at the other end, in the main thread, until dismissed. False if that end has gone.

    `on_signal` is called for a SIGINT or a SIGTERM from outside.
    """
    global _resident
    _resident = _resident or _Resident(channel, store)
    return _resident.attend(channel, on_signal)


class _TorchrunsStores:
    port: int | None = None

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def open(self, name: str, timeout: timedelta) -> dist.Store:
        self._store.set_timeout(timeout)
        return dist.PrefixStore(name, self._store)


class _Resident(Rank):
    def __init__(self, channel: Channel, store: dist.Store) -> None:
        super().__init__(channel, os.open(os.devnull, os.O_WRONLY), None, "")
        self._store = store
        self._jobs = 0
        self._attempt: contextlib.ExitStack | None = None  # undoes what makes this process a rank
        self._is_abandoned = self._is_dismissed = False
        # gloo's threads need the GIL to free their last collective, and abort the process if Python has ended by then.
        atexit.register(time.sleep, 0.2)

    def attend(self, channel: Channel, on_signal: Callable[[], object]) -> bool:
        self._channel, self._is_dismissed = channel, False
        self._link.connect(channel)
        self._loop.interrupter.on_outside_signal = on_signal
        threading.Thread(target=self._listen, name="nbddp-control", daemon=True).start()
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._link.disconnect)
            afterwards.callback(self._leave)
            for number in (signal.SIGINT, signal.SIGTERM):
                if (before := signal.signal(number, lambda *_: on_signal())) is not None:
                    afterwards.callback(signal.signal, number, before)
            while not isinstance((received := self._inbox.get())[0], messages.Dismiss):
                self._serve_one(*received)
        return self._is_dismissed

    def _serve_one(self, message: messages.Order, fds: list[int]) -> None:
        if isinstance(message, (messages.Exit, messages.Abandon)):
            if self._leave():
                self._link.send(messages.Leaving())
            return
        pid = os.getpid()
        try:
            self._handle(message, fds)
        except BaseException as error:
            if os.getpid() != pid:
                raise  # a child that the user's code forked, on its way out
            failure.report(error, self._table, self._link, fatal=True)

    def _listen(self) -> None:
        while (received := self._channel.receive()) is not None and not isinstance(received[0], messages.Dismiss):
            self._hear(received)
        if received is None:
            self._hear((messages.Abandon(), []))
        self._is_dismissed = received is not None
        self._inbox.put((messages.Dismiss(), []))

    def _hear(self, received: Received) -> None:
        if isinstance(received[0], messages.Setup):
            self._loop.reset()
            self._is_abandoned = False
        if not isinstance(received[0], messages.Abandon):
            return super()._hear(received)
        if not self._is_abandoned:
            self._is_abandoned = True
            super()._hear((messages.Interrupt(unblock=True), []))
        self._inbox.put(received)

    def _handle(self, message: messages.Order, fds: list[int]) -> None:
        if isinstance(message, messages.Call) and self._attempt is not None:
            self._attempt.enter_context(_as_a_job_leaves_them(message))
            self._attempt.enter_context(_logging_output(self._link, is_quiet=message.auto and self._rank_number > 0))
        super()._handle(message, fds)

    def _set_up(self, message: messages.Setup) -> None:
        undo = self._attempt = contextlib.ExitStack()
        self._rank_number, self._jobs = message.rank, self._jobs + 1
        undo.callback(gc.collect)
        undo.callback(self._forget_the_job)
        undo.enter_context(_own_main_module())
        undo.enter_context(_process_as_it_was())
        os.environ.update(message.env)
        accelerator.select(device := accelerator.at(message.gpu))
        settings.write(message.surroundings.torch_settings)
        if message.threads is not None:
            torch.set_num_threads(message.threads)
        if message.deterministic:
            flags.make_deterministic()
        undo.callback(setattr, disk, "current", own_disk := disk.current)
        setup.enter_context(message, device, self._link, self._loop).job = self._jobs
        if message.rank == 0:  # the supervisor is a thread here, and would wait for its own answer
            disk.current = own_disk
        if self._world is None:
            self._world = World(message, _TorchrunsStores(self._store))
            imports.install()
            setup.patch_for_training(self._world, self._link, self._loop)
        self._world.take_options(message)
        has_own_group = dist.is_initialized()  # the script's, which stays
        undo.callback(self._end_the_group, has_own_group)
        if not has_own_group:
            self._world.start()

    def _end_the_group(self, is_the_scripts: bool) -> None:
        assert self._world is not None
        if not is_the_scripts:
            self._world.end()
        elif self._is_abandoned and self._world.size > 1:
            self._world.end()  # its ranks are in different collectives

    def _forget_the_job(self) -> None:
        if self._job is not None:
            self._job.undo_module_changes()
        self._table.clear()
        self._job, self._table, self._is_ready, context.current = None, ObjectTable(in_kernel=False), False, None
        self._loop.models.reset()
        frameworks.forget_steps()
        importlib.import_module("nbddp._training.positions").forget()  # by name, as the helpers build on the rank

    def _leave(self) -> bool:
        """Says whether this was a rank."""
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            self._link.flush()
            attempt.close()
        return attempt is not None


@contextlib.contextmanager
def _own_main_module() -> Iterator[None]:
    """The job's variables are copies, and so are its classes, which cloudpickle would take for the script's own."""
    scripts, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    tracked = [
        internals.find(cloudpickle.cloudpickle, f"_DYNAMIC_CLASS_TRACKER_BY_{key}", {}) for key in ("ID", "CLASS")
    ]
    for each in tracked:
        each.clear()
    try:
        yield
    finally:
        sys.modules["__main__"] = scripts


@contextlib.contextmanager
def _process_as_it_was() -> Iterator[None]:
    env, torchs, threads, cwd = dict(os.environ), settings.read(), torch.get_num_threads(), os.getcwd()
    try:
        yield
    finally:
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env)
        settings.write(torchs)
        torch.set_num_threads(threads)
        with contextlib.suppress(OSError):
            os.chdir(cwd)


@contextlib.contextmanager
def _as_a_job_leaves_them(call: messages.Call) -> Iterator[None]:
    """The script's random generators. Only a job with auto and no seed goes on with them."""
    before = random_streams.read()
    try:
        yield
    finally:
        if call.streams is None:
            random_streams.write(before)


class _Tee:
    """A standard stream, of which the run's log gets what the job writes."""

    def __init__(self, name: str, link: Link, is_quiet: bool) -> None:
        self._name, self._stream, self._link, self._is_quiet = name, getattr(sys, name), link, is_quiet

    def write(self, text: str) -> int:
        # The supervisor's display writes here too, from a thread.
        if threading.current_thread() is threading.main_thread() and self._link.is_open:
            self._link.post(messages.Output(self._name, text))
            if self._is_quiet:
                return len(text)
        return int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _logging_output(link: Link, *, is_quiet: bool) -> Iterator[None]:
    out: Any = _Tee("stdout", link, is_quiet)
    err: Any = _Tee("stderr", link, is_quiet)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
