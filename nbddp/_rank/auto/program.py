"""Runs a job's code as one program on all ranks."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbddp._devices import accelerator, random_streams
from nbddp._devices.random_states import Streams
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.auto import mirroring, shared_loading
from nbddp._rank.auto.effects import clocks, file_effects, one_process
from nbddp._rank.auto.splitting import lazy_rows, split_patches
from nbddp._rank.auto.stand_ins import StandIns
from nbddp._rank.link import Link
from nbddp._rank.loop.timing import StepTimer


@contextlib.contextmanager
def as_one(link: Link, timer: StepTimer, streams: Streams | None) -> Iterator[None]:
    """`streams` are the notebook's, if the program is to go on with those. The notebook then gets them back."""
    rank = context.current
    assert rank is not None
    if streams is not None:
        random_streams.write(streams)
    with _mirrored(rank, link, timer) if rank.world_size > 1 else contextlib.nullcontext():
        try:
            yield
        finally:
            if streams is not None and rank.rank == 0 and link.is_open:
                link.post(messages.DrawnTo(random_streams.read()))


@contextlib.contextmanager
def _mirrored(rank: context.Context, link: Link, timer: StepTimer) -> Iterator[None]:
    channel = _channel_beside(dist.group.WORLD)
    mirror = mirroring.Mirror(rank.rank, rank.world_size, channel, timer, lambda text: link.post(messages.Note(text)))
    streams, secret = mirror.gather("the start", (random_streams.read(), secrets.token_bytes(16)))[0]
    random_streams.write(streams)
    with contextlib.closing(StandIns()) as stand_ins:
        stand_ins.callback(_part_again, rank)
        stand_ins.callback(lazy_rows.end_job)
        mirroring.current, rank.is_mirrored = mirror, True
        split_patches.install(stand_ins, mirror)
        shared_loading.install(stand_ins, mirror)
        file_effects.install(stand_ins, mirror)
        clocks.install(stand_ins, secret)
        one_process.install(stand_ins, mirror)
        yield
        lazy_rows.join_all(mirror, "the end")


@functools.lru_cache(1)
def _channel_beside(_: Any) -> Any:
    """Anew when the default group has been replaced."""
    return dist.new_group(backend="gloo")


def _part_again(rank: context.Context) -> None:
    """A later cell without auto needs a random stream for each rank."""
    mirroring.current, rank.is_mirrored = None, False
    if rank.rank:
        context.seed_the_cpu(seed := mirroring.digest((random_streams.read(), rank.rank)))
        accelerator.seed(rank.device, seed)
