"""A job's result in the form that its folder keeps, which needs neither the notebook nor the object table."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import types
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import torch

from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.link import Link
from nbddp._rank.loop.models import States
from nbddp._rank.sharded import proxies, shard_files
from nbddp._storage import checkpoint_files
from nbddp._storage.checkpoint_files import OWN_KEY
from nbddp._transfer import state_dicts, values
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.payload import Payload
from nbddp._transfer.state import code
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable


def others(payload: Payload, table: ObjectTable) -> dict[str, Any]:
    """All but the models that a launch would update, by name. Of what `bring_back` brings, that is what changed."""
    namespace, found = code.namespace(), {}
    for name, sent in payload.brought.items():
        value = namespace.get(name, sent)
        is_data = not callable(value) and not isinstance(value, types.ModuleType)
        if is_data and (value is not sent or any(each.dirty for each in table.survey([value]).entries)):
            found[name.strip("()").rpartition(" -> ")[2]] = value
    return {**found, **payload.companions}


def pack_others(outbox: delta.Outbox, payload: Payload) -> Span | None:
    """For `Run.load_into`. Their memory is in the outbox already, if the notebook's objects are updated."""
    states = {}
    for name, obj in payload.companions.items():
        with contextlib.suppress(Exception):  # as ZeroRedundancyOptimizer does, when only one rank asks
            states[name] = obj.detach() if torch.is_tensor(obj) else obj.state_dict()
    with contextlib.suppress(Exception):  # `load_into` then says that the run has none
        return outbox.pack(proxies.as_stored(states, remote_only=True), has=delta.is_shared_code) if states else None
    return None


def write_states(file: BinaryIO, states: States, others: Mapping[str, Any], *, root: str | None = None) -> None:
    """`root` is where the pieces of sharded models are, if not beside the file."""
    content = {name: state_dicts.of(name, proxies.as_stored(state)) for name, state in states.by_name.items()}
    left_out = dict(states.left_out)
    for name, obj in others.items():
        try:
            if hasattr(obj, "consolidate_state_dict"):
                raise TypeError("it is sharded over the ranks")
            if name not in content:
                content[name] = state_dicts.of(name, proxies.as_stored(state_dicts.raw(obj)))
        except Exception as error:
            left_out[name] = str(error)
    facts = {"models": list(states.by_name), "trained": states.trained, "left_out": left_out}
    checkpoint_files.save({**content, OWN_KEY: {**facts, "root": root} if root else facts}, file)


def send_states(link: Link, states: States | str, others: Mapping[str, Any], steps: int) -> None:
    if isinstance(states, str):
        return link.send(messages.StoredStates(states, steps))
    _send(link, messages.StoredStates(steps=steps), lambda file: write_states(file, _pooled(states), others))


def _pooled(states: States) -> States:
    assert context.current is not None
    checkpoint_store = context.current.checkpoint_store
    by_name = proxies.as_stored(states.by_name)
    with contextlib.suppress(OSError):  # then the supervisor meets the full disk too, and says so
        by_name = shard_files.with_frozen_pooled(by_name, states.frozen, lambda: checkpoint_store.place("result"))
    return states._replace(by_name=by_name)


def send_value(link: Link, value: Any) -> None:
    _send(link, messages.StoredValue(is_none=value is None), functools.partial(values.save, value))


class _ReportingWriter(io.BufferedWriter):
    """Writes to a segment. That can take minutes, and the supervisor gives up on a rank that stays silent."""

    def __init__(self, segment: Segment, link: Link) -> None:
        super().__init__(io.FileIO(segment.fd, "w", closefd=False))
        self._link = link

    def write(self, data: Any, /) -> int:
        self._link.still_working()
        return super().write(data)


def _send(link: Link, message: messages.StoredValue | messages.StoredStates, write: Callable[[BinaryIO], None]) -> None:
    with Segment() as segment:
        try:
            with _ReportingWriter(segment, link) as file:
                write(file)
        except Exception as error:
            return link.send(dataclasses.replace(message, why_not=f"{type(error).__name__}: {error}"))
        link.send(message, segment)
