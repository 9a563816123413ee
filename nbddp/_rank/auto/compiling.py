"""Keeps torch.compile from taking our stand-ins for a model's code."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from nbddp._compat import internals


def only_inlined(function: Any) -> Any:
    """It is traced as a part of its caller, but never compiled by itself after a graph break.

    One function of ours serves every module or every operation. Compiled alone it would use up the recompilations, and
    Dynamo, which tells no tensor method from another, would run the code of the wrong one.
    """
    if (skip := internals.find(importlib.import_module("torch._dynamo"), "eval_frame.skip_code")) is None:
        return torch.compiler.disable(function)
    skip(function.__code__)
    return function
