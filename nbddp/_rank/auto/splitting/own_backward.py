"""Checks the backward pass of the user's own autograd Functions, which a trial's forward pass says nothing about."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from nbddp._compat import internals, library_files
from nbddp._rank.auto.splitting.probing import Refusal


def nodes_behind(outputs: Iterable[Any]) -> list[Any]:
    """One for each kind of Function."""
    pending = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
    seen: set[Any] = set()
    found: dict[type, Any] = {}
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending.extend(each for each, _ in node.next_functions)
        if isinstance(node, BackwardCFunction) and type(node) not in found:
            code = internals.find(node, "_forward_cls.backward.__code__")
            if code is None or not library_files.is_library(code.co_filename):
                found[type(node)] = node
    return list(found.values())


def check(nodes: list[Any]) -> None:
    """Within a split call gradients are scaled, so a backward must be linear in them: one that clips is not."""
    for node in nodes:
        if not _is_linear(node):
            raise Refusal(f"{node.name()} does not scale with the gradient that it is given")


@torch.no_grad()
def _is_linear(node: Any) -> bool:
    if (forms := internals.find(node, "_input_metadata")) is None:
        return False
    device = torch.get_default_device()
    given = [torch.randn(each.shape, device=getattr(each, "device", device)).to(each.dtype) for each in forms]
    factor = 2.0**6 if any(each.dtype is torch.float16 for each in given) else 2.0**20
    small, large = (node.apply(*(each * scale for each in given)) for scale in (1 / factor, factor))
    pairs = zip(small, large, strict=True) if isinstance(small, tuple) else [(small, large)]
    return all(
        torch.allclose(ours * factor, theirs / factor, rtol=0, atol=0.05 * float(theirs.abs().max()) / factor)
        for ours, theirs in pairs
        if isinstance(ours, torch.Tensor) and ours.numel()
    )
