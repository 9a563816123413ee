"""A spare rank goes once through a DDP step. Most of a short launch is the page faults of doing each thing first."""

from __future__ import annotations

import gc
import inspect
import logging
import mmap
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist

from nbddp._compat import library_files
from nbddp._devices import driver_start, nvidia
from nbddp._rank import usage
from nbddp._rank.distributed import ddp
from nbddp._transfer.state import settings
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable

_UNKNOWN, _SAFE, _UNSAFE = range(3)
_verdict = mmap.mmap(-1, 1)  # shared by the fork server's children, so that only the first spares must find it out


def rehearse() -> None:
    """The accelerator's driver must wait until the job has chosen its devices, and a backward pass would start it."""
    _rehearse_set_up()
    if not dist.is_gloo_available():
        return
    if driver_start.is_impossible():
        _step(backward=True)
    elif driver_start.can_be_seen() and _leaves_the_driver_alone():
        _step(backward=False)


def _leaves_the_driver_alone() -> bool:
    """Another version of torch may start it anywhere, so a child that is thrown away goes first."""
    if _verdict[0] == _UNKNOWN:
        if not (child := os.fork()):
            try:
                _step(backward=False)
                os._exit(nvidia.driver_started())
            finally:
                os._exit(1)
        _verdict[0] = _UNSAFE if os.waitpid(child, 0)[1] else _SAFE
    return _verdict[0] == _SAFE


def _step(*, backward: bool) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # the job replaces the whole environment
    model = delta.loads(delta.dumps(torch.nn.Linear(2, 2)))
    table = ObjectTable(in_kernel=False)
    table.survey([model])
    table.clear()
    # In torch 2.16 this hook notes for good that the process is rank 0, and warns once it is another.
    with mock.patch.object(dist.distributed_c10d, "FlightRecorderHook", create=True):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    net = torch.nn.parallel.DistributedDataParallel(model)
    loss = net(torch.ones(2, 2)).sum()
    if backward:
        loss.backward()
    else:
        for parameter in net.parameters():
            parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
    torch.optim.SGD(net.parameters()).step()
    ddp.release(net)
    del net, loss
    dist.destroy_process_group()
    gc.collect()
    gc.freeze()


def _rehearse_set_up() -> None:
    logging.root.setLevel(logging.root.level)
    with warnings.catch_warnings():
        for _, message, _, module, _ in list(warnings.filters):
            warnings.filterwarnings("ignore", getattr(message, "pattern", ""), module=getattr(module, "pattern", ""))
    library_files.is_library(__file__)
    for function in (dist.init_process_group, torch.nn.parallel.DistributedDataParallel.__init__):
        inspect.signature(function)
    settings.read()
    usage.now()
