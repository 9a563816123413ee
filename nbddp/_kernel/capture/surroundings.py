"""The state of the kernel's process that ranks start from."""

from __future__ import annotations

import multiprocessing
import os
import sys
import warnings
from collections.abc import Collection

import torch

from nbddp._cluster import task_variables
from nbddp._compat import internals
from nbddp._kernel.capture import log_records, module_sources, user_modules
from nbddp._protocol import messages
from nbddp._supervisor.plan import Options, Plan
from nbddp._supervisor.start import unless_said
from nbddp._transfer.state import library_settings, settings

_last_environment: tuple[dict[object, object], dict[str, str]] = {}, {}


def plan(options: Options, imports: Collection[str], max_restarts: int = 0) -> Plan:
    authkey = bytes(multiprocessing.current_process().authkey)
    return Plan(options, read(options), list(imports), authkey, max_restarts)


def opening_notes(options: Options) -> list[str]:
    notes = [options.note] if options.note else []
    if edited := user_modules.edited():
        notes.append(
            f"{', '.join(edited)} changed on disk after the kernel imported {'it' if len(edited) == 1 else 'them'}. "
            "The ranks use the new version; the kernel has the older one until you reload it."
        )
    if lost := internals.lost_features(torch):
        notes += unless_said([f"With torch {torch.__version__}, nbddp does without {'; '.join(lost)}. Upgrade nbddp."])
    if options.deterministic:
        notes += unless_said(["deterministic=True makes runs repeatable, but can slow training down."])
    return notes


def read(options: Options) -> messages.Surroundings:
    filters = [
        (action, _pattern(message), f"{category.__module__}.{category.__qualname__}", _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]
    return messages.Surroundings(
        cwd=os.getcwd(),
        cwd_inode=os.stat(os.curdir).st_ino if options.cluster._is_this_machine else 0,
        path=[os.fspath(entry) for entry in sys.path],
        argv=list(sys.argv),
        env=_environment(),
        torch_settings=settings.read(),
        warning_filters=filters,
        modules=user_modules.describe() if options.cluster._is_this_machine else module_sources.with_sources(),
        library_settings=library_settings.read(),
        log_levels=log_records.levels(),
        handled_loggers=log_records.handled(),
    )


def _environment() -> dict[str, str]:
    """Decoding it takes as long as the rest of this, so that is done only after a change."""
    global _last_environment
    if (raw := dict(vars(os.environ).get("_data") or os.environ)) != _last_environment[0]:
        _last_environment = raw, task_variables.without(os.environ)
    return dict(_last_environment[1])


def _pattern(pattern: object) -> str:
    return str(getattr(pattern, "pattern", pattern) or "")
