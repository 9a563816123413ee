"""Sends the weights of a job that goes on. It runs in a thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

import torch
from torch import nn

from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank.jobs import storing
from nbddp._rank.link import Link
from nbddp._rank.loop import models
from nbddp._rank.loop.training_loop import Loop
from nbddp._transfer import state_dicts
from nbddp._transfer.memory.segment import Segment

Sent = Callable[[], Mapping[nn.Module, str]]  # the models that the job was given


def answer(link: Link, loop: Loop, sent: Sent) -> None:
    loop.has_begun.wait()
    with Segment() as segment:
        try:
            why_not = _write(segment, loop, sent)
        except Exception as error:
            why_not = f"{type(error).__name__}: {error}"
        link.send(messages.Peeked(why_not), segment if why_not is None else None)


def _write(segment: Segment, loop: Loop, sent: Sent) -> str | None:
    """Gives the reason why not, if any."""
    with contextlib.ExitStack() as between_steps, open(segment.fd, "wb", closefd=False) as file:
        between_steps.enter_context(loop.gate.closed())
        accelerator.select_in_thread()
        accelerator.wait_for_all_streams(accelerator.current())
        names, trained, retired = loop.models.to_send(sent())
        for model, name in names.items():
            if models.is_sharded(model):  # gathering it would take all ranks, at the same step
                return f"{name} is sharded over the ranks. Call nbddp.save in the loop, and load run.checkpoints.last"
        if isinstance(states := models.states_of(names, trained, retired=retired), str):
            return states
        values = [each for state in states.by_name.values() for each in state.values()]
        if all(torch.is_tensor(each) and accelerator.is_device(each.device) for each in values):
            states = states._replace(by_name={name: state_dicts.of(name, s) for name, s in states.by_name.items()})
            between_steps.close()  # these are copies, so training need not wait for the writing
        storing.write_states(file, states, {})
    return None
