"""Times a sample of the job's steps, and in each the waits for data and for the other ranks.

A step lasts from the end of one optimizer step to the end of the next. All ranks have just averaged their gradients
then, so one rank's delay and the others' wait for it fall into the same step.

On a device the moments are events in the job's stream, which are read once they have passed. A wait of the host's
thus counts only as far as it leaves the device idle. Where events cannot be timed, the host's clock serves for the
steps in which the device has kept up with it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import xxhash
from torch.autograd.graph import get_gradient_edge

from nbddp._compat import internals
from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import ddp
from nbddp._rank.loop.iterators import IteratorWatch

Cause = Literal["data", "ranks"]
Work = Literal["models", "split", "backward"]  # with auto=True: calls of models, those of them that are split

_WARM_UP = 3  # steps, in which DDP lays out its buckets anew and the allocator grows
_ALL_UNTIL = 64
_ONE_IN = 16
_MOST_WAITS = 10_000  # in a step; after the job's last, its sample stays open
_MOST_QUEUED = 128  # steps that are not yet read, or not yet sent


def is_sampled(step: int) -> bool:
    """The same on all ranks. By a hash, so that no period of the loop hides from the sample."""
    return step > _WARM_UP and (step <= _ALL_UNTIL or not xxhash.xxh3_64_intdigest(b"", step) % _ONE_IN)


class Sample:
    """One step's moments."""

    def __init__(self, step: int, rank: context.Context, *, by_events: bool, accumulates: bool) -> None:
        """`accumulates` says that the last sample had several forward passes."""
        self.step = step
        self.forwards = 0
        self.is_typical = True
        self.has_failed = False
        self._rank, self._pauses = rank, rank.pauses
        self._thread = threading.get_ident()
        self._stream = accelerator.stream_of(rank.device)
        self._on_device = accelerator.is_device(rank.device)
        self._by_events = by_events and self._on_device
        self._waits: list[tuple[Cause, Any, Any]] = []
        self._spans: list[tuple[Work, Any, Any]] = []
        self._depth = 0
        self._wrappers: set[int] = set()
        self._hooks: list[tuple[Any, Any]] = []
        self._has_averaged = self._has_hidden_waits = False
        self._start = self._since = self._end = self._now()
        self._accumulates, self._led = accumulates, set[int]()
        self._lead: tuple[Any, int] | None = self._start, 0  # when it began, and the number of waits by then
        self._leads: list[tuple[Any, Any, list[tuple[Cause, Any, Any]]]] = []  # each with the waits within it

    def _now(self) -> Any:
        if not self._on_device:
            return time.perf_counter()
        try:
            event = accelerator.mark_in(self._rank.device, self._stream, timed=self._by_events)
            self.is_typical &= event is not None and (self._by_events or event.query())
        except Exception:  # timing must never cost the job, which will hear of a broken device by itself
            event, self.is_typical, self.has_failed = None, False, True
        return event if self._by_events else time.perf_counter()

    def _enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = self._now()

    def end_wait(self, cause: Cause) -> None:
        self._depth -= 1
        if not self._depth and self.is_typical:
            self._waits.append((cause, self._since, self._now()))
            self.is_typical &= len(self._waits) < _MOST_WAITS

    def begin_wait(self, cause: Cause, subject: Any) -> bool:
        """Says whether it is timed, and `end_wait` is due. For data, `subject` is the loader's iterator."""
        if not self.is_typical or self._depth or threading.get_ident() != self._thread or os.getpid() != self._rank.pid:
            return False
        if cause == "data":
            # A pass begins by starting its workers, and an evaluation begins with a pass.
            self.is_typical = bool(internals.find(subject, "_num_yielded")) and torch.is_grad_enabled()
        elif self._on_device and accelerator.stream_of(self._rank.device) != self._stream:
            self._has_hidden_waits = True  # as with FSDP: this stream does not tell how long the job's waits for it
            return False
        self._enter()
        return True

    @contextlib.contextmanager
    def span(self, work: Work) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append((work, start, self._now()))
        self.is_typical &= len(self._spans) < _MOST_WAITS

    def begin_wait_for_shards(self) -> bool:
        """As `begin_wait`, where the job's stream waits for FSDP's. In a backward pass autograd's thread calls."""
        if not self.is_typical or self._depth:
            return False
        self._has_averaged = True
        self._enter()
        return True

    def watch_backward(self, wrapper: Any) -> None:
        """DDP waits for the averaged gradients in a callback that it queues for the end of the backward pass.

        One that is queued earlier runs just before that, and one that this queues in turn runs just after. Hooks on
        two parameters do, since one may be unused, or be in the inner pass of a reentrant checkpoint.
        """
        if id(wrapper) not in self._wrappers and self._rank.world_size > 1:
            self._wrappers.add(id(wrapper))
            for parameter in ddp.first_and_last_trained(wrapper):
                node = get_gradient_edge(parameter).node
                self._hooks.append((node, node.register_prehook(self._on_gradient)))

    def end_lead(self, wrapper: Any) -> None:
        """A DDP model is called. Its lead is the time since the last optimizer step or backward pass."""
        self.forwards += 1
        if self._lead is not None and self.is_typical:
            (start, waits), self._lead = self._lead, None
            self._leads.append((start, self._now(), self._waits[waits:]))
            self.is_typical &= len(self._leads) < _MOST_WAITS
        if self._accumulates and id(wrapper) not in self._led:
            self._led.add(id(wrapper))
            for parameter in ddp.first_and_last_trained(wrapper):
                node = get_gradient_edge(parameter).node
                self._hooks.append((node, node.register_prehook(self._await_lead)))

    def _await_lead(self, _: Any) -> None:
        _at_the_end_of_backward(lambda: _at_the_end_of_backward(self._begin_lead))  # after DDP's own callback

    def _begin_lead(self) -> None:
        self._lead = self._now(), len(self._waits) + bool(self._depth)

    def _lead_seconds(self) -> float | None:
        whole = sum(self._between(start, end) for start, end, _ in self._leads)
        waited = sum(self._between(start, end) for _, _, waits in self._leads for _, start, end in waits)
        return max(0.0, whole - waited) if self._leads else None

    def _on_gradient(self, _: Any) -> None:
        _at_the_end_of_backward(self._before_averaging)

    def _before_averaging(self) -> None:
        self._has_averaged = True
        self._enter()
        _at_the_end_of_backward(lambda: self.end_wait("ranks"))

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop()[1].remove()

    def finish(self) -> None:
        self._end = self._now()
        self.unhook()
        misses_waits = not self._has_averaged and (self._has_hidden_waits or bool(self._wrappers))
        self.is_typical &= not misses_waits and not self._depth and self._pauses == self._rank.pauses

    def has_passed(self) -> bool:
        return not self._by_events or (not accelerator.is_capturing(self._rank.device) and self._end.query())

    def read(self) -> messages.StepTime:
        seconds = {"data": 0.0, "ranks": 0.0}
        for cause, start, end in self._waits:
            seconds[cause] += self._between(start, end)
        total = self._between(self._start, self._end)
        split, lead = self._split_seconds(), self._lead_seconds()
        return messages.StepTime(self.step, total, seconds["data"], seconds["ranks"], split, lead)

    def _split_seconds(self) -> float | None:
        """The backward pass counts as split in the same proportion as the forward passes."""
        seconds = {"models": 0.0, "split": 0.0, "backward": 0.0}
        for work, start, end in self._spans:
            seconds[work] += self._between(start, end)
        return seconds["split"] * (1 + seconds["backward"] / seconds["models"]) if seconds["models"] else None

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._by_events else end - start)


def _at_the_end_of_backward(callback: Callable[[], None]) -> None:
    if (queue := internals.find(torch.autograd.Variable, "_execution_engine.queue_callback")) is not None:
        queue(callback)


class StepTimer:
    def __init__(self) -> None:
        self.sample: Sample | None = None  # of the step that is under way
        self._unread: deque[Sample] = deque(maxlen=_MOST_QUEUED)
        self._unsent: deque[messages.StepTime] = deque(maxlen=_MOST_QUEUED)
        self._taking = threading.Lock()
        self._by_events = True  # until the device refuses
        self._accumulates = False
        self._iterators = IteratorWatch()

    def is_due(self, step: int) -> bool:
        """Whether `after_step` has anything to do."""
        return self.sample is not None or bool(self._unread) or is_sampled(step + 1)

    def after_step(self, step: int) -> None:
        if (sample := self.sample) is not None:
            self.sample = None
            sample.finish()
            self._by_events &= not sample.has_failed
            self._accumulates = sample.forwards > 1
            if sample.is_typical:
                self._unread.append(sample)
        self.read()
        if is_sampled(step + 1) and context.current is not None:
            self.sample = Sample(step + 1, context.current, by_events=self._by_events, accumulates=self._accumulates)
            self._iterators.begin()

    def read(self) -> None:
        """For the job's thread alone, since another's call to the driver would break a graph that is being captured."""
        try:
            while self._unread and self._unread[0].has_passed():
                self._unsent.append(self._unread.popleft().read())
        except Exception:
            self._by_events = False
            self._unread.clear()

    def span(self, work: Work) -> contextlib.AbstractContextManager[None]:
        sample = self.sample
        return sample.span(work) if sample is not None and sample.is_typical else contextlib.nullcontext()

    def skip_this_step(self) -> None:
        if self.sample is not None:
            self.sample.is_typical = False

    def take(self) -> list[messages.StepTime]:
        """For a heartbeat, in any thread."""
        with self._taking:
            iterating = self._iterators.look()
            return [self._unsent.popleft()._replace(iterating=iterating) for _ in range(len(self._unsent))]

    def end_job(self) -> None:
        if self.sample is not None:
            self.sample.unhook()
        self.sample, self._accumulates = None, False
        self._unread.clear()
        self._iterators.end()
