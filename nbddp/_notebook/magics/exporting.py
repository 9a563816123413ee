"""What `nbddp.export` and `%%ddp --export` share: their options, and what they say."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from nbddp._jobs import sources
from nbddp._jobs.spec import Invocation, check_auto
from nbddp._kernel import options
from nbddp._run.run_table import short_path
from nbddp._supervisor import trackers


def export(call: Invocation, folder: Any, *, seed: Any, overwrite: Any, **given: Any) -> Path:
    """`given` are options of a launch."""
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise TypeError(f'folder must be a path, such as "exported", not {folder!r}.')
    if given["devices"] not in (None, "cpu"):
        raise ValueError('A script takes one GPU for each of torchrun\'s processes. Leave out devices, or give "cpu".')
    if given["backend"] is not None and not isinstance(given["backend"], str):
        raise TypeError(f'backend must be a name, such as "gloo", not {given["backend"]!r}.')
    targets = trackers.check(given["log_to"])
    if not all(each.by_name for each in targets):
        raise ValueError(
            'A script has none of the notebook\'s trackers, so log_to can only be "tensorboard" or "wandb".'
        )
    checked = options.resolve(1, "cpu", None, given["timeout"], seed, given["deterministic"], given["env"])
    check_auto(options.check_flag("auto", given["auto"]), options.check_flag("independent", given["independent"]))
    given.update(timeout=checked.timeout, env=checked.env, log_to=[each.kind for each in targets])
    path = Path(folder).expanduser().absolute()
    for_the_script = sources.script_options(checked.seed, **given)
    for note in sources.export(call, path, for_the_script, overwrite=options.check_flag("overwrite", overwrite)):
        print(f"nbddp: {note}", file=sys.stderr)
    return path


def how_to_run(folder: Path, nprocs: int | None) -> str:
    return (
        f"Exported, and not run. torchrun --nproc-per-node={nprocs or 'N'} {short_path(folder / 'train.py')} runs it."
    )
