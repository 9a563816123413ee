"""A spare rank goes once through a DDP step. Most of a short launch is the page faults of doing each thing first."""

from __future__ import annotations

import gc
import inspect
import logging
import os
import warnings

import torch
import torch.distributed as dist

from nbddp._compat import library_files
from nbddp._devices import accelerator
from nbddp._rank import usage
from nbddp._rank.distributed import ddp, transports
from nbddp._transfer.state import settings
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable


def rehearse() -> None:
    _rehearse_set_up()
    # A backward pass starts the accelerator's driver, which must wait until the job has chosen its devices.
    if accelerator.kind() is not None or not dist.is_gloo_available():
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # the job replaces the whole environment
    model = delta.loads(delta.dumps(torch.nn.Linear(2, 2)))
    table = ObjectTable(in_kernel=False)
    table.survey([model])
    table.clear()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    net = torch.nn.parallel.DistributedDataParallel(model)
    net(torch.ones(2, 2)).sum().backward()
    torch.optim.SGD(net.parameters()).step()
    ddp.release(net)
    del net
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
    with transports.without_dns("127.0.0.1"):
        usage.now()
