"""Patches to accelerate, in ranks only: its metrics reach the run, and it does not train alone without a word."""

from __future__ import annotations

import types
from typing import Any

from nbddp._rank import imports
from nbddp._rank.link import Link
from nbddp._rank.patches import frameworks, patching
from nbddp._transfer.pickling import wrappers

_ADVICE = "On the CPU, leave ACCELERATE_USE_CPU at nbddp's 'true', and do not set LOCAL_RANK or WORLD_SIZE."


def install(link: Link) -> None:
    def made(accelerator: Any, *_: Any, **__: Any) -> None:
        frameworks.warn_if_alone(link, "accelerate", accelerator.num_processes, _ADVICE)

    def logs(_: Any, values: Any, step: Any = None, *__: Any, **___: Any) -> None:
        frameworks.record(values, step)

    def sharded(_: Any, result: Any, data_loader: Any, *__: Any, **___: Any) -> None:
        if result is not data_loader:
            vars(result)[wrappers.ORIGIN] = data_loader  # which is what the notebook keeps

    def patch(module: types.ModuleType) -> None:
        patching.after(module.Accelerator, "__init__", made)
        patching.before(module.Accelerator, "log", logs)
        patching.after(module.Accelerator, "prepare_data_loader", sharded)

    imports.after_import("accelerate.accelerator", patch)
