"""Follows the user's training loop through what every loop does: draw a batch, call a model, step an optimizer."""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbddp._devices import accelerator, graphs
from nbddp._protocol import channel, messages
from nbddp._rank import context, failure
from nbddp._rank.distributed import gradients, recovery
from nbddp._rank.distributed.group import World
from nbddp._rank.link import Link
from nbddp._rank.loop import reclaiming, timing
from nbddp._rank.loop.diagnostics import Diagnostics
from nbddp._rank.loop.interrupter import Interrupter
from nbddp._rank.loop.models import Models
from nbddp._rank.loop.reclaiming import Reclaimer
from nbddp._rank.loop.step_gate import StepGate
from nbddp._rank.loop.step_ledger import StepLedger
from nbddp._rank.loop.stopper import Stopper
from nbddp._rank.loop.timing import StepTimer
from nbddp._rank.sharded import optimizer_shards, parking
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code

_MOST_STEPS_BETWEEN = 16  # of other optimizers; beyond that, the leading one's phase is over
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
        self.iterations = self.steps = self.draws = 0
        self.how = "failed"
        self._leader: Any = lambda: None
        self._since_leader = 0
        self.wants_after_step = False
        self._times_this_step = False
        self._ledger = StepLedger()
        self._is_in_job = False
        self._unseen_optimizer: torch.optim.Optimizer | None = None

    def expect(self, world: World, objects: Iterable[Any], *, is_cell: bool, is_independent: bool) -> None:
        """Prepare for a job that uses these objects."""
        self.diagnostics.begin_job(is_cell=is_cell, is_independent=is_independent)
        debugs, replicas = False, self.diagnostics.replicas
        for obj in objects:
            if type(obj) is types.FunctionType or type(obj) is types.CodeType:
                uses = code.uses(obj if isinstance(obj, types.CodeType) else obj.__code__)
                debugs = debugs or not _DEBUGS.isdisjoint(uses.words)
                replicas.note_code(uses)
            elif type(obj) is torch.nn.Parameter:
                replicas.from_notebook.add(id(obj))
            elif issubclass(type(obj), torch.optim.Optimizer):
                self.stopper.has_optimizer = True
                gradients.note_optimizer(obj)
        world.be_patient(debugs)

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        """Around the user's code. A stop ends the block without an exception."""
        self.stopper.begun = self._is_in_job = True
        self.has_begun.set()
        try:
            self._ledger.begin_job()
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
                self._is_in_job = False
                self._ledger.refuse_steps(False)  # as in a debugger
                self.end_capture()
                if self._unseen_optimizer is not None:
                    self.models.before_step(self._unseen_optimizer)  # an earlier cell may have compiled it
                    self._unseen_optimizer = None
                self.timer.end_job()
                self.diagnostics.end_job(self.models, is_whole=self.how in ("finished", "stopped"))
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
        if not torch.is_grad_enabled() or not self._link.is_open:
            return
        if not self.stopper.has_optimizer:
            self._ledger.has_unseen_steps = True  # the loop may change the weights by itself
        if not isinstance(wrapper, wrappers.Transparent):  # which tells by itself, under torchrun too
            gradients.of(wrapper).forwarded(wrapper)
        self.diagnostics.fed(wrapper, (inputs, named))
        if (sample := self.timer.sample) is not None:
            sample.end_lead(wrapper)
            if wrapper.require_backward_grad_sync:
                sample.watch_backward(wrapper)

    def on_optimizer_made(self) -> None:
        self.stopper.has_optimizer = True

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._link.is_open:
            return
        if graphs.capture is not None:  # the step is made at each replay, and not now
            graphs.capture.optimizer = graphs.capture.optimizer or weakref.ref(optimizer)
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
            parking.follow_replacements()
            optimizer_shards.meet(optimizer)
        gradients.before_step(optimizer)
        known = self.models.before_step(optimizer)
        self.diagnostics.before_step(optimizer, known.steps, self.models)
        known.steps += 1
        if leads:
            self._times_this_step = self.timer.is_due(self.iterations)
        self.wants_after_step = self._times_this_step or accelerator.current() is not accelerator.CPU
        if self.gate.hold is not None and not accelerator.is_capturing(accelerator.current()):
            self.timer.skip_this_step()
            self.gate.pass_through(leads=leads)
        # Last, since all of the above may wait for the device, and be freed by an abort.
        if accelerator.current() is not accelerator.CPU and not self._ledger.begin_step():
            self.iterations -= leads
            recovery.forget_scaling(optimizer)
            self.interrupter.strike()
        self.steps += 1
        optimizer_shards.count_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._link.is_open or graphs.capture is not None:
            return
        if accelerator.current() is not accelerator.CPU:
            self._ledger.end_step()
        if self._times_this_step and self._leader() is optimizer:
            self._times_this_step = False
            self.timer.after_step(self.iterations)

    def note_unseen_step(self, optimizer: torch.optim.Optimizer) -> None:
        """For a step inside a compiled graph. The compiler repeats these assignments after each call of that."""
        self._ledger.has_unseen_steps = True
        self._unseen_optimizer = optimizer

    def begin_capture(self) -> graphs.Capture:
        self.gate.begin_capture()
        self.timer.skip_this_step()
        graphs.capture = graphs.Capture()
        return graphs.capture

    def end_capture(self) -> None:
        graphs.capture = None
        self.gate.end_capture()

    @contextlib.contextmanager
    def replaying(self, capture: graphs.Capture) -> Iterator[None]:
        """Around a graph's replay. One that has an optimizer's step in it counts as that step."""
        optimizer = None if capture.optimizer is None else capture.optimizer()
        if optimizer is not None:
            self.before_step(optimizer)
        elif capture.optimizer is not None:
            self._ledger.has_unseen_steps = True
        yield
        if optimizer is not None:
            self.after_step(optimizer)
        for action in capture.after_replay:
            action()

    def prepare_for_an_abort(self) -> None:
        """For the control thread."""
        self._ledger.refuse_steps(self._is_in_job)
        self._link.send(messages.LastStep(self._ledger.is_sound(waits_for_the_job=self._is_in_job)))

    def check_last_step(self) -> None:
        """After a failure, for which no abort may be needed."""
        if accelerator.current() is not accelerator.CPU:
            self._link.send(messages.LastStep(self._ledger.is_sound(waits_for_the_job=False)))


def _wait_for_the_gpu() -> None:
    """NCCL's calls return before they are done. A rank whose GPU waits for a peer must not pass for finished."""
    if context.current is not None and context.current.pid == os.getpid():
        accelerator.wait_for_stream(context.current.device)
