"""Gives the weights of a job that goes on, or that will not finish. It runs in a thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.jobs import storing
from nbddp._rank.link import Link
from nbddp._rank.loop import models
from nbddp._rank.loop.training_loop import Loop
from nbddp._rank.sharded.live_copies import LiveCopy
from nbddp._storage.shard_folders import Place
from nbddp._transfer import state_dicts
from nbddp._transfer.memory.segment import Segment

_MOST_TRIES = 200  # to find all ranks of a sharded model at one step


class Source(NamedTuple):
    """The job whose weights are wanted."""

    link: Link
    loop: Loop
    sent: Callable[[], Mapping[nn.Module, str]]  # the models that it was given
    store: Callable[[], Any]  # the ranks' own


def states(source: Source, place: tuple[Any, ...] | None, *, goes_on: bool) -> models.States | str:
    """With a `place` all ranks call this, and write their parts of the sharded models there."""
    loop, copies = source.loop, {}
    if place is not None:

        def sharded() -> list[nn.Module]:
            accelerator.select_in_thread()
            if goes_on:
                accelerator.wait_for_all_streams(accelerator.current())
            return list(filter(models.is_sharded, models.outermost(list(loop.models.to_send(source.sent())[0]))))

        copy = LiveCopy(source.store(), Place(*place), source.link.still_working, lambda: loop.steps)
        try:
            copies = copy.take(sharded, loop.gate.closed, _MOST_TRIES) if goes_on else copy.take(sharded)
        except RuntimeError as error:
            return f"their shards do not make one model, since {error}"
    names, trained, retired = loop.models.to_send(source.sent())
    if not goes_on and not trained and not copies and any(map(models.is_sharded, names)):
        return "it had made no step, and its model is sharded"  # the error must not wait for a copy of that
    return models.states_of(names, trained, copies, retired)


def answer(source: Source, place: tuple[Any, ...] | None) -> None:
    source.loop.has_begun.wait()
    with Segment() as segment:
        try:
            why_not = _write(segment, source, place)
        except Exception as error:
            why_not = f"{type(error).__name__}: {error}"
        if context.current is not None and context.current.rank == 0:
            needs_all = place is None and why_not is not None and why_not.endswith(models.IS_SHARDED)
            source.link.send(messages.Peeked(why_not, needs_all), segment if why_not is None else None)


def _write(segment: Segment, source: Source, place: tuple[Any, ...] | None) -> str | None:
    """Gives the reason why not, if any."""
    with contextlib.ExitStack() as between_steps, open(segment.fd, "wb", closefd=False) as file:
        if place is None:
            between_steps.enter_context(source.loop.gate.closed())
            accelerator.select_in_thread()
            accelerator.wait_for_all_streams(accelerator.current())
        if isinstance(found := states(source, place, goes_on=True), str):
            return found
        values = [each for state in found.by_name.values() for each in state.values()]
        if all(torch.is_tensor(each) and accelerator.is_device(each.device) for each in values):
            found = found._replace(by_name={name: state_dicts.of(name, s) for name, s in found.by_name.items()})
            between_steps.close()  # these are copies, so training need not wait for the writing
        storing.write_states(file, found, {}, root=None if place is None else Place(*place).root)
    return None
