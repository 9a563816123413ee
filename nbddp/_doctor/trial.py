"""A real launch: an all-reduce, and a short training that must equal one process's."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import nbddp
from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._devices import accelerator, nccl
from nbddp._doctor.environment import Finding

_PER_RANK, _STEPS = 8, 20
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}  # in float64 no GPU takes short cuts

_CPU_FIX = "Check that the loopback interface is up, and that no firewall or sandbox blocks connections to 127.0.0.1."


def _train(model: nn.Module, data: Any, batch_size: int, *, alone: bool = False) -> None:
    net = model if alone else nbddp.prepare(model)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for x, y in (torch.utils.data.DataLoader if alone else nbddp.loader)(data, batch_size):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()


def _job(model: nn.Module, data: Any) -> tuple[float, str]:
    device, described = nbddp.device(), ""
    if device != accelerator.CPU:
        free, total = accelerator.free_and_total(device)
        described = f"{accelerator.name(device)}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    summed = torch.full([1 << 20], nbddp.rank() + 1.0, device=device)
    if nbddp.world_size() > 1 or accelerator.traits().has_collectives:
        dist.all_reduce(summed)
    _train(model, data, _PER_RANK)
    return summed.min().item() if summed.min() == summed.max() else float("nan"), described


def launch(
    nprocs: int, devices: list[int] | None, patience: float, cluster: RemoteCluster | None = None
) -> Iterator[Finding]:
    size = nprocs * (cluster.nodes if cluster else 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(dtype := accelerator.traits().widest_float)
    data = torch.utils.data.TensorDataset(*torch.randn(_STEPS * _PER_RANK * size, 17, dtype=dtype).split(16, 1))
    expected, fix = copy.deepcopy(model), _CPU_FIX if devices is None else nccl.DOCTORS_ADVICE
    _train(expected, data, _PER_RANK * size, alone=True)
    try:
        run = nbddp.notebook_launch(
            _job, (model, data), nprocs, devices=devices or "cpu", cluster=cluster, background=True, display="none"
        )
        run.wait(patience)
    except TimeoutError:
        yield Finding("launch", f"Not done after {patience:g} s:\n{run.stacks()!r}", fix, True)
        return
    except Exception as error:
        yield Finding("launch", f"{type(error).__name__}: {error}", fix, True)
        return

    yield Finding("launch", repr(run).partition("finished, ")[2].rstrip(">"))
    for index, (_, described) in zip((devices or []) * (size // nprocs), run.rank_values, strict=False):
        yield Finding(f"GPU {index}", described)
    sums, right = [each[0] for each in run.rank_values], size * (size + 1) / 2
    wrong = any(each != right for each in sums)
    text = f"The ranks got {sums}, not {right}." if wrong else "Right on all ranks."
    yield Finding("all-reduce", text, fix if wrong else "", wrong)
    pairs = zip(model.parameters(), expected.parameters(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    wrong = not difference <= _TOLERANCES[dtype]
    text = f"After {_STEPS} steps the weights are {difference:.0e} from one process's."
    yield Finding("training", text, fix if wrong else "", wrong)
