"""A simulated accelerator, "sim", for the CPU build of torch. Importing this registers it. See ../README.md."""

import os

import torch

from simdevice import memory, module, operators, patches
from simdevice.faults import resume, stall
from simdevice.memory import stats

__all__ = ["resume", "stall", "stats"]

torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim", module.sim)
if (os.uname().sysname, os.uname().machine) == ("Linux", "x86_64"):
    patches._make_guard_native()
_libraries = operators._register_operators()  # kept, or the kernels would go
patches._patch()
os.register_at_fork(after_in_child=memory._forked)
