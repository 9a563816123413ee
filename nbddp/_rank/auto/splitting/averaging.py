"""Averages the parameters' gradients by the end of `backward()`, in buckets that start while it is still running.

The buckets of a backward pass are those of the last one at the same line that began with the same parameter.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from nbddp._compat import user_code
from nbddp._devices import backends
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.splitting import row_collectives
from nbddp._rank.distributed import tensor_collectives

_BUCKET = 25 << 20  # bytes, as in DDP


class _Sent(NamedTuple):
    bucket: list[int]
    flat: torch.Tensor
    work: Any


@dataclass
class _Backward:
    line: Any
    ready: dict[int, None] = field(default_factory=dict)  # in order
    due: list[list[int]] = field(default_factory=list)  # the last is the next
    sent: list[_Sent] = field(default_factory=list)
    settled: set[int] = field(default_factory=set)  # sent, with no gradient since


class Averaging:
    """For one job. It knows a parameter by a number that is the same on all ranks, and holds none."""

    def __init__(self, mirror: mirroring.Mirror) -> None:
        self._mirror = mirror
        self._numbers: Any = WeakIdKeyDictionary()
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._hooks: list[Any] = []
        self._layouts: dict[Any, list[list[int]]] = {}
        self._backward: _Backward | None = None
        # The last pass's buckets on the CPU, where new memory costs page faults. A device's allocator keeps its own.
        self._spares: dict[tuple[int, ...], torch.Tensor] = {}

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor in self._numbers

    def follow(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and tensor not in self._numbers:
                number = self._numbers[tensor] = len(self._parameters)
                self._parameters.append(weakref.ref(tensor))
                self._hooks.append(tensor.register_post_accumulate_grad_hook(functools.partial(self._note, number)))

    def close(self) -> None:
        self._spares.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def around_backward(self, run: Callable[[], None]) -> None:
        self._backward = this = _Backward(user_code.line())
        try:
            run()
        finally:
            self._backward = None
        self._finish(this)

    def of_results(self, inputs: Iterable[Any], gradients: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
        """For `torch.autograd.grad`."""
        return tuple(
            row_collectives.averaged(gradient) if gradient is not None and each in self else gradient
            for each, gradient in zip(inputs, gradients, strict=True)
        )

    def _note(self, number: int, _: torch.Tensor) -> None:
        if (this := self._backward) is None:
            return
        if not this.ready:
            this.due = self._layouts.get((this.line, number), [])[::-1]
        this.ready[number] = None
        this.settled.discard(number)  # a reentrant checkpoint can add to a gradient again
        while this.due and this.due[-1][-1] in this.ready and all(each in this.ready for each in this.due[-1]):
            self._send(this, this.due.pop())

    def _parameter(self, number: int) -> torch.Tensor:
        parameter = self._parameters[number]()
        assert parameter is not None
        return parameter

    @torch.no_grad()
    def _send(self, this: _Backward, bucket: list[int]) -> None:
        parameters = list(map(self._parameter, bucket))
        parts = [(torch.zeros_like(each) if each.grad is None else each.grad).reshape(-1) for each in parameters]
        spare = self._spares.pop(tuple(bucket), None)
        fits = spare is not None and all(each.is_cpu and each.dtype == spare.dtype for each in parts)
        flat = torch.cat(parts, out=spare.resize_(0)) if spare is not None and fits else torch.cat(parts)
        flat = flat.to(backends.device_for(flat.device)).div_(self._mirror.size)
        this.sent.append(_Sent(bucket, flat, dist.all_reduce(flat, async_op=True)))
        this.settled.update(bucket)

    def _finish(self, this: _Backward) -> None:
        ready, mirror = list(this.ready), self._mirror
        if len(set(mirror.meet("backward()", number=mirroring.digest(ready)))) > 1:  # the rows took different ways
            everyones = mirror.gather("backward()", (ready, [each.bucket for each in this.sent], this.settled))
            for bucket in max((each[1] for each in everyones), key=len)[len(this.sent) :]:
                self._send(this, bucket)
            ready = sorted({number for each in everyones for number in each[0]})
            this.settled.clear()
            self._layouts.clear()
        elif ready and (this.due or len(this.settled) < len(ready)):
            self._layouts[this.line, ready[0]] = self._buckets(ready)
        self._spares = {tuple(each.bucket): each.flat for each in this.sent if each.flat.is_cpu}
        while this.sent:
            self._receive(this.sent.pop(0), this.settled)
        rest = [self._parameter(number) for number in ready if number not in this.settled]
        if any(each.grad is not None and each.grad.requires_grad for each in rest):  # by `create_graph=True`
            for each in rest:
                each.grad = row_collectives.averaged(torch.zeros_like(each) if each.grad is None else each.grad)
        elif rest:
            tensor_collectives.average_gradients(rest, [True] * len(rest), None)

    def _receive(self, sent: _Sent, settled: set[int]) -> None:
        sent.work.wait()
        parameters = list(map(self._parameter, sent.bucket))
        parts = sent.flat.split([each.numel() for each in parameters])
        with torch.no_grad():
            for number, parameter, part in zip(sent.bucket, parameters, parts, strict=True):
                if number in settled and parameter.grad is not None:
                    parameter.grad.copy_(part.view(parameter.shape))

    def _buckets(self, ready: list[int]) -> list[list[int]]:
        buckets: list[list[int]] = []
        sort, size = None, 0
        for number in ready:
            gradient = self._parameter(number).grad
            if gradient is None or gradient.is_sparse or gradient.requires_grad:
                continue
            if (gradient.device, gradient.dtype) != sort or size >= _BUCKET:
                sort, size = (gradient.device, gradient.dtype), 0
                buckets.append([])
            buckets[-1].append(number)
            size += gradient.nbytes
        return buckets
