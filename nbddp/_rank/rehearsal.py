"""A spare rank goes once through a DDP step. Most of a short launch is the page faults of doing each thing first."""

from __future__ import annotations

import gc
import os

import torch
import torch.distributed as dist

from nbddp._transfer import parcel, settings


def rehearse() -> None:
    # A backward pass starts the GPU driver, which must wait for the job's CUDA_VISIBLE_DEVICES.
    if torch._C._get_accelerator().type != "cpu" or not dist.is_gloo_available():
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # the job replaces the whole environment
    settings.read()
    model = parcel.loads(parcel.dumps(torch.nn.Linear(2, 2)))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    net = torch.nn.parallel.DistributedDataParallel(model)
    net(torch.ones(2, 2)).sum().backward()
    torch.optim.SGD(net.parameters()).step()
    net._remove_autograd_hooks()
    del net
    dist.destroy_process_group()
    gc.collect()
    gc.freeze()
