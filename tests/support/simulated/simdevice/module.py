"""`torch.sim`."""

import types
from typing import Any

import torch

from simdevice import faults, graph
from simdevice.memory import _capacity, _counts, _index, _slot, _state, _thread, _use, device_count, held_by_others
from simdevice.operators import _generator


def _current_device() -> int:
    _use()
    return _index()


def _exchange_device(device: Any) -> int:
    previous, _thread.index = _current_device(), _index(device)
    return previous


def _set_device(device: Any) -> None:
    _exchange_device(device)


def _memory_stats(device: Any = None) -> dict[str, Any]:
    sizes = {"all": {"current": _counts[0][_slot(device)], "peak": _counts[0][_slot(device) + 1]}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes}


def _reset_peak(device: Any = None) -> None:
    _counts[0][_slot(device) + 1] = _counts[0][_slot(device)]


sim: Any = types.ModuleType("torch.sim")
vars(sim).update(
    is_available=lambda: sim.device_count() > 0,
    is_initialized=lambda: _state.used,
    _is_in_bad_fork=lambda: _state.bad_fork,
    device_count=device_count,
    current_device=_current_device,
    set_device=_set_device,
    device=lambda device: torch.accelerator.device_index(_index(device)),
    get_device_name=lambda device=None: "Simulated device",
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    synchronize=lambda device=None: _use() or faults.check_no_capture() or faults.resume(),
    Stream=lambda device=None, priority=0: faults.Stream(device="sim"),
    Event=faults.Event,
    current_stream=lambda device=None: faults.Stream(device="sim"),
    stream=lambda stream: torch.accelerator.device_index(None),
    is_current_stream_capturing=faults.is_capturing,
    Graph=graph.Graph,
    empty_cache=lambda: None,
    memory_allocated=torch.accelerator.memory_allocated,
    memory_reserved=torch.accelerator.memory_reserved,
    max_memory_allocated=torch.accelerator.max_memory_allocated,
    reset_peak_memory_stats=_reset_peak,
    mem_get_info=lambda device=None: (_capacity() - _counts[0][_slot(device)] - held_by_others(device), _capacity()),
    manual_seed=lambda seed: _state.seeds.update({_index(): seed}),  # as with CUDA, seeding is no use of the device
    manual_seed_all=lambda seed: _state.seeds.update(dict.fromkeys(range(sim.device_count()), seed)),
    initial_seed=lambda: _generator(None).initial_seed(),
    get_rng_state=lambda device=None: _generator(device).get_state(),
    set_rng_state=lambda state, device=None: _generator(device).set_state(state),
    get_rng_state_all=lambda: [sim.get_rng_state(index) for index in range(sim.device_count())],
    set_rng_state_all=lambda states: [sim.set_rng_state(state, index) for index, state in enumerate(states)],
)
