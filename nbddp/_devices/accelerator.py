"""The accelerator that this build of torch is for, through what all of torch's device modules have in common."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

CPU = torch.device("cpu")
_BROKEN = re.compile(
    r"device-side assert|illegal (memory access|instruction) was encountered|unspecified launch failure"
    r"|(CUDA|HIP) error: (misaligned address|uncorrectable ECC)|ERROR_DEVICE_LOST"
)
BROKEN_ADVICE = (
    "The device is unusable in that process from then on. The usual cause is an index out of range, such as a label or "
    "a token id. Devices report late, so the traceback may show a later line: run it again with "
    "env={'CUDA_LAUNCH_BLOCKING': '1'} (in a cell, --env CUDA_LAUNCH_BLOCKING=1), or with devices='cpu'."
)


class Traits(NamedTuple):
    """Where a kind of accelerator departs from the others."""

    visibility: tuple[str, ...] = ()  # the variables that choose its devices; the first that is set wins
    has_collectives: bool = True  # without them it serves one rank only
    pins_memory: bool = True
    widest_float: torch.dtype = torch.float64


TRAITS = {
    "cuda": Traits((*(["HIP_VISIBLE_DEVICES"] if torch.version.hip else []), "CUDA_VISIBLE_DEVICES")),
    "xpu": Traits(("ZE_AFFINITY_MASK",)),
    "mps": Traits(has_collectives=False, pins_memory=False, widest_float=torch.float32),
}

_TELLS_BY_THE_BUILD = torch.__version__ >= "2.7"  # before, torch asks the driver for its accelerator
_selected: torch.device | None = None


def kind() -> str | None:
    """Such as "cuda", which ROCm calls itself too. Asking starts no driver, and there may be no such device."""
    if _TELLS_BY_THE_BUILD:
        found = torch.accelerator.current_accelerator()
        return None if found is None else found.type
    built = {"cuda": torch.backends.cuda.is_built(), "xpu": torch.version.xpu, "mps": torch.backends.mps.is_built()}
    return next((name for name, is_built in built.items() if is_built), None)


def traits() -> Traits:
    """A CPU build has CUDA's, since it may launch on a cluster that has GPUs."""
    return TRAITS.get(kind() or "cuda", Traits())


def kind_on_a_cluster() -> str:
    """A laptop's own GPU says nothing about those of the nodes."""
    return (kind() if traits().has_collectives else None) or "cuda"


def is_device(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


@functools.cache
def _module(device_type: str) -> Any:
    return torch.get_device_module(device_type)


def _ask(device: torch.device, question: str, *arguments: Any, default: Any = None) -> Any:
    """Not every device module has every function."""
    function = getattr(_module(device.type), question, None) if is_device(device) else None
    return default if function is None else function(*arguments)


def count() -> int:
    """This may start the driver. `visible.devices` does not."""
    return 0 if (name := kind()) is None or not _module(name).is_available() else int(_module(name).device_count())


def is_in_use() -> bool:
    """Whether this process may have tensors on a device."""
    if (name := kind()) is None:
        return False
    return bool(getattr(_module(name), "is_initialized", _module(name).is_available)())


def at(index: int | None) -> torch.device:
    """None is the CPU."""
    if index is not None and kind() is None:
        raise RuntimeError(f"This build of torch ({torch.__version__}) is for the CPU. Install one for the GPUs.")
    return CPU if index is None else torch.device(str(kind()), index)


def select(device: torch.device) -> None:
    """Make it this process's own. Each thread starts on device 0, where its first call would take memory."""
    global _selected
    _selected = device
    _ask(device, "set_device", device)


def select_in_thread() -> None:
    if _selected is not None:
        select(_selected)


def current() -> torch.device:
    """The one that was selected, or else torch's current one, or else the CPU."""
    if _selected is not None:
        return _selected
    return at(_ask(at(0), "current_device", default=0)) if count() else CPU


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    context: contextlib.AbstractContextManager[Any] = _ask(device, "device", device, default=contextlib.nullcontext())
    return context


def name(device: torch.device) -> str:
    return str(_ask(device, "get_device_name", device, default=device.type))


def is_broken_by(error: str) -> bool:
    """Whether, after an error with this text, every call to the device fails."""
    return _BROKEN.search(error) is not None


# Streams


def wait_for_stream(device: torch.device) -> None:
    """Until what this thread has queued is done."""
    stream = stream_of(device)
    _ask(device, "synchronize") if stream is None else stream.synchronize()


def wait_for_all_streams(device: torch.device) -> None:
    with using(device):
        _ask(device, "synchronize")


def mark(device: torch.device) -> Any:
    """An event, whose `query()` says whether all that is queued now is done. None if the device has no events."""
    return mark_in(device, stream_of(device))


def stream_of(device: torch.device) -> Any:
    """This thread's current one. None if the device has no streams."""
    return _ask(device, "current_stream", device)


def mark_in(device: torch.device, stream: Any, *, timed: bool = False) -> Any:
    """As `mark`. Once two timed ones have passed, `first.elapsed_time(second)` gives the milliseconds between them."""
    if stream is None or is_capturing(device):
        return None
    event = _module(device.type).Event(enable_timing=True) if timed else _ask(device, "Event")
    event.record(stream)
    return event


def is_capturing(device: torch.device) -> bool:
    """While a graph is recorded, nothing may wait for the device."""
    return bool(_ask(device, "is_current_stream_capturing"))


@contextlib.contextmanager
def on_a_new_stream(device: torch.device) -> Iterator[None]:
    stream = _ask(device, "Stream", device)
    with contextlib.nullcontext() if stream is None else _ask(device, "stream", stream):
        yield


# Memory, in bytes


def allocated(device: torch.device) -> int:
    """In this process's tensors."""
    return int(_ask(device, "memory_allocated", device) or _ask(device, "current_allocated_memory", default=0))


def reserved(device: torch.device) -> int:
    """With what the allocator keeps for later."""
    return int(_ask(device, "memory_reserved", device) or _ask(device, "driver_allocated_memory", default=0))


def peak(device: torch.device, *, reset: bool = False) -> int:
    """Of `allocated`."""
    found = int(_ask(device, "max_memory_allocated", device) or allocated(device))
    if reset:
        _ask(device, "reset_peak_memory_stats", device)
    return found


def free_and_total(device: torch.device) -> tuple[int, int]:
    if (found := _ask(device, "mem_get_info", device)) is not None:
        return int(found[0]), int(found[1])
    total = int(_ask(device, "recommended_max_memory", default=sys.maxsize))
    return total - reserved(device), total


def empty_cache() -> None:
    if is_in_use():
        _ask(at(0), "empty_cache")


# Random numbers


def seed(device: torch.device, number: int) -> None:
    has_several = is_device(device) and hasattr(_module(device.type), "manual_seed_all")
    _ask(device, "manual_seed_all" if has_several else "manual_seed", number)


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    """By the kind's name, as a checkpoint has it."""
    state = _ask(device, "get_rng_state", device)
    return {} if state is None else {device.type: state}


def set_random_state(device: torch.device, saved: dict[str, Any]) -> None:
    if device.type in saved:
        _ask(device, "set_rng_state", saved[device.type].clone(), device)
