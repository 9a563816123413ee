"""What can be told without a launch."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import platform
import resource
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from nbddp._cluster import machine
from nbddp._devices import backends, nccl, visible
from nbddp._transfer.memory import free_memory


class Finding(NamedTuple):
    topic: str
    text: str
    fix: str = ""
    fails: bool = False  # with a fix and without this, it is advice


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def versions() -> Iterator[Finding]:
    found = {name: _version(name) for name in ("nbddp", "ipython", "ipykernel", "tqdm", "ray")}
    listed = ", ".join(f"{name} {version}" for name, version in found.items() if version)
    yield Finding(
        "versions", f"Python {platform.python_version()} on {sys.platform}, torch {torch.__version__}, {listed}"
    )
    if not dist.is_available() or not dist.is_gloo_available():
        yield Finding("torch", "This build has no torch.distributed with gloo.", "Install torch from PyPI.", True)


def gpus() -> Iterator[Finding]:
    """Each visible one is described by its rank, in the trial."""
    if names := visible.devices():
        backend = backends.for_devices()
        yield Finding("GPUs", f"{len(names)} visible, {visible.platform()}, over {backend}")
        for workaround in nccl.apart_from(os.environ, nccl.workarounds(names)) if backends.is_nccl(backend) else ():
            yield Finding("NCCL", workaround.note, "None is needed." if workaround.env else "Enlarge /dev/shm.")
    else:
        yield Finding("GPUs", *(visible.why_none() or ("None, so ranks run on the CPU.", "", False)))


def limits() -> Iterator[Finding]:
    free = free_memory.free()
    amount = "Unknown memory" if math.isinf(free) else f"{free / 2**30:.1f} GiB"
    fix = "A rank needs a few hundred MiB before any model. Raise the container's limit." if free < 2**30 else ""
    yield Finding(
        "memory", f"{amount} free within this process's limits, and {machine.usable_cores()} cores", fix, bool(fix)
    )
    if os.path.isdir("/dev/shm"):
        size = shutil.disk_usage("/dev/shm").total
        fix = (
            "nbddp does without it, but GPUs with no direct link may need it. In Docker, pass --shm-size=8g."
            if size < 2**30
            else ""
        )
        yield Finding("/dev/shm", f"{size / 2**30:.2f} GiB", fix)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    fix = "Run `ulimit -n 4096` before starting Jupyter." if 0 < descriptors < 1024 else ""
    yield Finding("open files", f"{descriptors} per process", fix)


def widgets() -> Iterator[Finding]:
    kernel_side, lab, lab_side = map(_version, ("ipywidgets", "jupyterlab", "jupyterlab_widgets"))
    otherwise = "Or set NBDDP_DISPLAY=html."
    if kernel_side is None:
        yield Finding(
            "widgets", "ipywidgets is missing, so runs show as HTML, with no Stop button.", "pip install ipywidgets"
        )
    elif lab is not None and lab_side is None:
        yield Finding("widgets", "JupyterLab cannot draw them.", f"pip install jupyterlab_widgets. {otherwise}", True)
    elif lab is None:
        text = f"ipywidgets {kernel_side}; JupyterLab is not in this environment."
        yield Finding("widgets", text, f"If they do not show, install jupyterlab_widgets where it is. {otherwise}")
    else:
        yield Finding("widgets", f"ipywidgets {kernel_side}, JupyterLab {lab}, jupyterlab_widgets {lab_side}")
