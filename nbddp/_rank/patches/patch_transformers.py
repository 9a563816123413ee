"""A patch to transformers, in ranks only: what the Trainer logs reaches the run."""

from __future__ import annotations

import types
from typing import Any

from nbddp._rank import imports
from nbddp._rank.patches import frameworks, patching

_NO_CURVES = ("epoch", "total_flos", "_runtime", "_samples_per_second", "_steps_per_second", "_preparation_time")


def install(_: object) -> None:
    def logs(_: Any, __: Any, state: Any, ___: Any, logs: dict[str, Any]) -> None:
        frameworks.record(
            {name: each for name, each in logs.items() if not name.endswith(_NO_CURVES)}, state.global_step
        )

    def patch(module: types.ModuleType) -> None:
        patching.before(module.CallbackHandler, "on_log", logs)

    imports.after_import("transformers.trainer_callback", patch)
