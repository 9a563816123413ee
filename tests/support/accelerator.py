"""The accelerator that the tests use: the real one if there is one, and else the simulated one."""

import os
import pathlib

import torch

SIMULATED = pathlib.Path(__file__).parent / "simulated"
IS_REAL = torch.accelerator.is_available()
CAN_SIMULATE = torch.__version__.startswith("2.13.") and not torch.backends.cuda.is_built()
COUNT = torch.accelerator.device_count() if IS_REAL else 2 * CAN_SIMULATE
ENV = {} if IS_REAL else {"PYTHONPATH": os.pathsep.join(filter(None, [str(SIMULATED), os.environ.get("PYTHONPATH")]))}

PRELUDE = f"""
KIND = {torch.accelerator.current_accelerator().type if IS_REAL else "sim"!r}
gpu = torch.get_device_module(KIND)
"""


def why_not(count=1, real=False, simulated=False):
    """The arguments are those of the mark `gpu`."""
    if real and not IS_REAL:
        return "needs a real GPU"
    if simulated and IS_REAL:
        return "needs the simulated device's counters or faults"
    return f"needs {count} GPU{'s' * (count > 1)}, or the CPU build of torch 2.13" if count > COUNT else None
