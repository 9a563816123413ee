"""What `doctor --full` trains: GPT-2's architecture with AdamW. Run as a program, this is one rank of plain DDP."""

from __future__ import annotations

import atexit
import gc
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import nbddp
from nbddp._devices import accelerator, copies

_LENGTH, _LAYERS = 16, 4


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        return torch.add(x, self.mlp(x))


class Gpt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(8 * width, width), nn.Parameter(torch.zeros(_LENGTH, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(_LAYERS)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 8 * width, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss."""
        scores = self.head(self.blocks(self.tokens(text[:, :-1]) + self.places))
        return F.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())


def text(device: torch.device) -> torch.Tensor:
    return torch.arange(_LENGTH + 1, device=device)[None]


def train(net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(3):
        optimizer.zero_grad()
        net(text(accelerator.current())).backward()
        optimizer.step()


class Use(NamedTuple):
    """Bytes."""

    peak: int  # on the device
    to_cpu: int  # in nbddp's own copies


def use() -> Use:
    """Since the last call."""
    found = Use(accelerator.peak(accelerator.current(), reset=True), copies.bytes_to_cpu)
    copies.bytes_to_cpu = 0
    return found


def launched(model: nn.Module, optimizer: torch.optim.Optimizer, report: Path) -> None:
    """It reports at exit, so that the way back counts too."""
    if nbddp.is_main():
        atexit.register(lambda: report.write_text(json.dumps(use())))
    train(nbddp.prepare(model), optimizer)


def folds(width: int) -> list[int]:
    peaks = []
    for _ in range(5):
        model: Any = Gpt(width)
        train(nbddp.prepare(model), torch.optim.AdamW(model.parameters()))
        del model
        gc.collect()
        peaks.append(use().peak)
    return peaks


def _plain_ddp(width: str, rank: str, size: str, backend: str, meeting_file: str) -> None:
    accelerator.select(device := accelerator.at(int(rank)))
    net: nn.Module = Gpt(int(width)).to(device)
    if accelerator.traits().has_collectives:
        dist.init_process_group(backend, f"file://{meeting_file}", rank=int(rank), world_size=int(size))
        net = nn.parallel.DistributedDataParallel(net, [device])
    train(net, torch.optim.AdamW(net.parameters()))
    print(f"\n{use().peak}", flush=True)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    _plain_ddp(*sys.argv[1:])
