"""What becomes of a launch's sharded models, once all ranks have ended its function."""

from __future__ import annotations

import gc
import os
from collections.abc import Mapping, Sequence

from torch import nn

from nbddp._compat import dtensors
from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._rank.loop.models import States
from nbddp._rank.sharded import parking, proxies
from nbddp._rank.sharded.census import Census
from nbddp._storage import stored_tensors
from nbddp._storage.shard_folders import LEAST_FROZEN
from nbddp._storage.stored_tensors import ON_DISK


def settle(models: Sequence[nn.Module], call: messages.Call, link: Link) -> Census:
    """A collective. Park them, and write to disk what the run's folder is to keep or the notebook has no memory for."""
    gc.collect()  # the function's own optimizer is no result
    parking.park()
    required = {shard for model in models for module in model.modules() for shard in proxies.on(module).values()}
    census = Census(link.still_working, required=required)
    if call.stores:
        tensors = [shard.tensor for shard in required]
        has_a_base = dtensors.nbytes(each for each in tensors if not each.requires_grad) >= LEAST_FROZEN
        in_pieces = has_a_base or dtensors.nbytes(tensors) >= stored_tensors.LARGE
        census.store(lambda shard: shard.is_remote or in_pieces, "result")
    elif call.sends_back:
        census.store(lambda shard: shard.is_remote and shard.stored is None, "scratch")
    return census


def as_stored(states: States | str) -> States | str:
    """For the kernel. Those of a model that it has in memory are in the delta anyway."""
    return (
        states
        if isinstance(states, str)
        else states._replace(by_name=proxies.as_stored(states.by_name, remote_only=True))
    )


def is_on_meta(model: nn.Module) -> bool:
    """Whether the notebook has it on the meta device, and this job has had values for it."""
    return any(shard.is_remote and shard.stored for module in model.modules() for shard in proxies.on(module).values())


def notes(models: Mapping[str, nn.Module]) -> list[str]:
    lines = []
    for name, model in models.items():
        if is_on_meta(model):
            folder = next(vars(each)[ON_DISK] for each in model.parameters() if ON_DISK in vars(each)).root.path
            lines.append(
                f"{name} stays on the meta device. Its weights are on disk, in {os.path.basename(folder)}/, from where "
                "run.weights, nbddp.save_weights and the next nbddp.prepare read them."
            )
    return lines
