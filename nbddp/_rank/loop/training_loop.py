"""Follows the user's training loop through what every loop does: draw a batch, call a model, step an optimizer."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import time
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbddp._devices import accelerator
from nbddp._protocol import channel, messages
from nbddp._rank import context, failure
from nbddp._rank.distributed import recovery
from nbddp._rank.distributed.group import World
from nbddp._rank.link import Link
from nbddp._rank.loop import reclaiming, timing
from nbddp._rank.loop.diagnostics import Diagnostics
from nbddp._rank.loop.interrupter import Interrupter
from nbddp._rank.loop.models import Models
from nbddp._rank.loop.reclaiming import Reclaimer
from nbddp._rank.loop.step_gate import StepGate
from nbddp._rank.loop.stopper import Stopper
from nbddp._rank.loop.timing import StepTimer
from nbddp._transfer.state import code

_MOST_STEPS_BETWEEN = 16  # of other optimizers; beyond that, the leading one's phase is over
_STEP_WAIT = 2.0  # seconds for the device to catch up with the job's last step
_DEBUGS = frozenset(["breakpoint", "set_trace", "input"])


class Loop:
    def __init__(self, link: Link) -> None:
        self.models = Models()
        self.reclaimer = Reclaimer(self.models)
        self.stopper = Stopper()
        self.interrupter = Interrupter(inspect.unwrap(Loop.job).__code__, [channel, reclaiming, timing])
        self.diagnostics = Diagnostics(link)
        self.timer = StepTimer()
        self.gate = StepGate()
        self.has_begun = threading.Event()  # the first job
        self._link = link
        self._thread = threading.get_ident()  # the job's
        self.reset()

    def reset(self) -> None:
        """For the control thread, in order with the requests to stop that follow."""
        self.stopper.reset()
        self.interrupter.reset()
        self.iterations = self.draws = 0
        self.how = "failed"
        self._leader: Any = lambda: None
        self._since_leader = 0
        self.wants_after_step = False
        self._times_this_step = False
        self._last_step: Any = None  # an event on the device

    def expect(self, world: World, objects: Iterable[Any]) -> None:
        """The next job uses these objects."""
        debugs = False
        for obj in objects:
            if type(obj) is types.FunctionType or type(obj) is types.CodeType:
                body = obj if isinstance(obj, types.CodeType) else obj.__code__
                debugs = debugs or not _DEBUGS.isdisjoint(code.uses(body).words)
            elif issubclass(type(obj), torch.optim.Optimizer):
                self.stopper.has_optimizer = True
        world.be_patient(debugs)

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        """Around the user's code. A stop ends the block without an exception."""
        self.diagnostics.reset()
        self.stopper.begun = True
        self.has_begun.set()
        try:
            with self.interrupter.job():
                yield
                _wait_for_the_gpu()
                if self._link.is_open:
                    self.timer.read()
            self.how = self._how_stopped() or "finished"  # the user's code may have caught it
        except BaseException as error:
            how = self._how_stopped(error)
            if how is None or not self._link.is_open:
                raise
            _wait_for_the_gpu()
            self.how = how
            failure.mention(error, self._link)
        finally:
            if self._link.is_open:
                self.timer.end_job()
                # Only a failure or a stop is urgent. Otherwise this goes along with the results.
                tell = self._link.post if self.how == "finished" else self._link.send
                tell(messages.Done(self._link.heartbeat(), self.how))

    def _how_stopped(self, error: BaseException | None = None) -> str | None:
        if self.stopper.reached:
            return "stopped"
        # Another rank may have broken the collective before this one heard that it must stop.
        cut_off = error is not None and (self.stopper.asked or self.interrupter.asked) and failure.lost_peer(error)
        return "interrupted" if self.interrupter.struck or cut_off else None

    def on_batch(self, batches: Any, batch: Any) -> None:
        if threading.get_ident() == self._thread and self._link.is_open:
            self.stopper.before_batch(grad_enabled=torch.is_grad_enabled())
            self.draws += 1
            self.diagnostics.drew(batches, batch)

    def on_forward(self, wrapper: Any, _: Any, /, *inputs: Any, **named: Any) -> None:
        """A DDP model is called."""
        if not torch.is_grad_enabled():
            return
        self.diagnostics.fed(wrapper, (inputs, named))
        if (sample := self.timer.sample) is not None and wrapper.require_backward_grad_sync:
            sample.watch_backward(wrapper)

    def on_optimizer_made(self) -> None:
        self.stopper.has_optimizer = True

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._link.is_open:
            return
        if (leader := self._leader()) is None or self._since_leader > _MOST_STEPS_BETWEEN:
            leader, self._leader = optimizer, weakref.ref(optimizer)
        leads = leader is optimizer
        try:
            self.stopper.before_step(leads=leads)
        except KeyboardInterrupt:
            recovery.forget_scaling(optimizer)  # the job may catch this, and go on to save or to train
            raise
        self.iterations += leads
        self._since_leader = 0 if leads else self._since_leader + 1
        if context.current is not None:
            context.current.steps += 1
        if self.models.is_new(optimizer):
            self.reclaimer.reclaim()
        known = self.models.before_step(optimizer)
        self.diagnostics.before_step(optimizer, known.steps, self.models)
        known.steps += 1
        if leads:
            self._times_this_step = self.timer.is_due(self.iterations)
        self.wants_after_step = self._times_this_step or accelerator.current() is not accelerator.CPU
        if self.gate.hold is not None and not accelerator.is_capturing(accelerator.current()):
            self.timer.skip_this_step()
            self.gate.pass_through(leads=leads)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._link.is_open:
            return
        if (device := accelerator.current()) is not accelerator.CPU:
            self._last_step = accelerator.mark(device)
        if self._times_this_step and self._leader() is optimizer:
            self._times_this_step = False
            self.timer.after_step(self.iterations)

    def check_last_step(self) -> None:
        """Any thread may call. NCCL queues its collectives, and an abort lets the steps behind them run."""
        deadline, step, is_queued = time.monotonic() + _STEP_WAIT, self._last_step, False
        with contextlib.suppress(RuntimeError):  # a broken device, which has its own report
            accelerator.select_in_thread()
            while (is_queued := step is not None and not step.query()) and time.monotonic() < deadline:
                time.sleep(0.005)
        self._link.send(messages.LastStep(is_queued))


def _wait_for_the_gpu() -> None:
    """NCCL's calls return before they are done. A rank whose GPU waits for a peer must not pass for finished."""
    if context.current is not None and context.current.pid == os.getpid():
        accelerator.wait_for_stream(context.current.device)
