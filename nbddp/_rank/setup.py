"""Turns a copy of the host into a rank that sees what the notebook sees."""

from __future__ import annotations

import builtins
import os
import random
import sys
import types
import warnings

import torch

from nbddp._protocol import messages
from nbddp._rank import context, group, imports, patch_multiprocessing, patch_torch, patch_tqdm
from nbddp._rank.link import Link
from nbddp._rank.models import Models
from nbddp._transfer import settings


def set_up(setup: messages.Setup, listener_fd: int | None, link: Link, models: Models) -> None:
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = main
    imports.install()

    os.environ.clear()
    os.environ.update({**setup.surroundings.env, **setup.env})
    adopt(setup.surroundings)
    if setup.threads is not None:
        torch.set_num_threads(setup.threads)
    if setup.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False

    device = torch.device("cpu") if setup.gpu is None else torch.device("cuda", setup.gpu)
    if setup.gpu is not None:
        torch.cuda.set_device(device)
    local_size = int(setup.env["LOCAL_WORLD_SIZE"])
    context.current = context.Context(setup.rank, setup.local_rank, setup.world_size, local_size, device, setup.seed)

    patch_tqdm.install(link)
    patch_multiprocessing.install()
    models.watch()
    with group.without_dns():
        world = group.World(setup, listener_fd)
        world.start()
    patch_torch.install(world)


def adopt(surroundings: messages.Surroundings) -> None:
    os.chdir(surroundings.cwd)
    sys.path[:] = surroundings.path
    sys.argv[:] = surroundings.argv
    imports.use(surroundings.modules)
    settings.write(surroundings.torch_settings)
    for action, message, category, module, line in reversed(surroundings.warning_filters):
        owner, _, name = category.rpartition(".")
        found = getattr(sys.modules.get(owner), name, None)
        if found is not None:
            warnings.filterwarnings(action, message, found, module, line)  # type: ignore[arg-type]


def seed() -> None:
    """Forked ranks start with one and the same random state."""
    assert context.current is not None
    value = context.current.seed + context.current.rank
    random.seed(value)
    torch.default_generator.manual_seed(value)  # torch.manual_seed spends milliseconds on absent devices
    if context.current.device.type == "cuda":
        torch.cuda.manual_seed_all(value)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(value % 2**32)
