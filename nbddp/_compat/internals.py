"""The one way to torch's private names. A release may drop any of them, so each use says what to do without.

The exceptions are a module's `_modules` and `_parameters`, which are part of every pickled model.
"""

from __future__ import annotations

from typing import Any

_FEATURES = {
    "utils.data.dataloader._BaseDataLoaderIter": "stopping between batches",
    "nn.parallel.DistributedDataParallel._pre_forward": "the warning about unsharded data",
    "distributed.ProcessGroup._get_sequence_number_for_group": "telling uneven data from a slow rank",
    "distributed.distributed_c10d._get_default_store": "waits of any length in save, restore and main_first",
    "autograd.Variable._execution_engine.queue_callback": "run.speed",
    "_C._storage_Use_Count": "leaving frozen weights out of what comes back",
}


def find(owner: Any, path: str, default: Any = None) -> Any:
    """`owner.path`, or `default` if this torch lacks any part of it."""
    if "." not in path:
        return getattr(owner, path, default)
    try:
        for name in path.split("."):
            owner = getattr(owner, name)
    except AttributeError:
        return default
    return owner


def lost_features(torch: Any) -> list[str]:
    """What users would miss with this torch."""
    return [feature for path, feature in _FEATURES.items() if find(torch, path) is None]
