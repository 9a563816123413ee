"""`torch.sim.Graph`, which has the methods of `torch.cuda.CUDAGraph`."""

import threading

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from simdevice import faults


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(each.device.type == "sim" for each in _tensors((args, kwargs))):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:  # what exists before the capture changes only at a replay
            self._calls.append((operator, args, kwargs, None))
            return args[0] if operator._schema.returns else None
        result = operator(*args, **kwargs)
        if not operator.is_view:
            self._calls.append((operator, args, kwargs, result))
        return result


def _tensors(tree):
    return [each for each in _pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


class Graph:
    """A replay runs the captured operators again, on the same memory, and no other Python code."""

    def capture_begin(self):
        self.thread, self.is_ruined, self._calls = threading.get_ident(), False, []
        faults.capturing, self._recorder = self, _Recorder(self._calls)
        self._recorder.__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        faults.capturing = None
        if self.is_ruined:
            raise RuntimeError("sim error: operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self._calls:
            again = operator(*args, **kwargs)
            for old, new in zip(_tensors(result), _tensors(again), strict=False):
                old.data.copy_(new)
