"""Patches to torch, in ranks only, by which the ranks agree on their data and their gradients. Each has its reason."""

from __future__ import annotations

import functools
import os
from collections import Counter
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DistributedSampler, dataloader, dataset

from nbddp._compat import dtensors, internals
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import beside, beside_shards, gradients, roll_call, seeding
from nbddp._rank.distributed.group import World
from nbddp._rank.link import Link
from nbddp._rank.loop.diagnostics import Diagnostics
from nbddp._rank.patches import patch_fsdp
from nbddp._rank.patches.patching import after, before


def install(world: World, link: Link, diagnostics: Diagnostics) -> None:
    _connect_roll_calls(world, link)
    _patch_seeding()
    _patch_loaders(diagnostics)
    if world.size > 1:
        _patch_random_split()
        _patch_gradient_readers()
        _patch_for_evidence(diagnostics)


def _connect_roll_calls(world: World, link: Link) -> None:
    def ask(key: roll_call.Key, facts: Any, main_only: bool) -> Any:
        assert context.current is not None
        counts, sends = world.collectives(), world.sends()
        begun = {group: count - sends.get(group, 0) for group, count in counts.items()}
        call = messages.RollCall(key, facts, begun, context.current.meetings, main_only)
        if main_only and world.rank == 0:
            if link.is_open:
                link.send(call)
            return [facts]
        return link.ask(call)

    roll_call.ask_supervisor = ask


def _patch_seeding() -> None:
    """A loader's orders follow `torch.manual_seed`, and the generator does not show that it got the same seed again."""
    manual_seed = torch.manual_seed

    @functools.wraps(manual_seed)
    def noted(seed: Any) -> torch.Generator:
        generator = manual_seed(seed)
        seeding.note(int(seed))
        return generator

    torch.manual_seed = torch.random.manual_seed = torch.compiler.disable(noted)


def _patch_loaders(diagnostics: Diagnostics) -> None:
    """A pass's dataset is looked at before anything is loaded, and its sampler gets its epoch before it is drawn."""
    iterator = internals.find(dataloader, "_BaseDataLoaderIter")

    def begin_again(batches: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:  # with workers that persist
            diagnostics.begin_pass(batches, loader)

    before(iterator, "__init__", diagnostics.begin_pass)
    before(iterator, "_reset", begin_again)
    after(DistributedSampler, "set_epoch", lambda sampler, *_, **__: diagnostics.sampler_epochs.note_set(sampler))


def _patch_random_split() -> None:
    """Each rank has a seed of its own, and would make a split of its own. All take rank 0's."""
    randperm, counts = internals.find(dataset, "randperm"), Counter[tuple[int, int]]()

    def shared_randperm(length: int, *, generator: torch.Generator | None = None) -> torch.Tensor:
        is_global = generator is None or generator is torch.default_generator
        state = bytes(torch.get_rng_state().tolist()) if is_global else None
        own: torch.Tensor = randperm(length, generator=generator, device="cpu")
        if not is_global or context.current is None or gradients.ranks_are_independent:
            return own
        counts[key := (context.current.job, length)] += 1
        if (first := roll_call.of_main(("random_split", length, counts[key]), state)) in (None, state):
            return own
        shared = torch.Generator().set_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
        return torch.randperm(length, generator=shared, device="cpu")

    if randperm is not None:
        vars(dataset)["randperm"] = (
            shared_randperm  # random_split is its only user, under whatever name it was imported
        )


def _patch_gradient_readers() -> None:
    """Gradients that `no_sync` has left must be averaged before they are clipped, or checked for an overflow."""
    settle = torch.compiler.disable(gradients.settle)

    def patch_clipping(name: str) -> None:
        clip = getattr(torch.nn.utils.clip_grad, name)

        @functools.wraps(clip)
        def settled(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and gradients.is_anything_unsettled():
                parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
                settle(parameters)
            if is_compiling() or not patch_fsdp.has_prepared_any():
                return clip(parameters, *args, **kwargs)
            with beside_shards.as_replicated():
                return dtensors.whole(clip(parameters, *args, **kwargs))  # a norm that can be printed

        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            setattr(module, name, settled)

    def before_unscaling(_: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        if not is_compiling() and gradients.is_anything_unsettled():
            settle(beside.parameters_of(optimizer))

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        patch_clipping(name)
    for name in ("unscale_", "step"):
        before(torch.amp.GradScaler, name, before_unscaling)
    after(torch.optim.Optimizer, "add_param_group", lambda optimizer, *_, **__: gradients.note_optimizer(optimizer))


def _patch_for_evidence(diagnostics: Diagnostics) -> None:
    """These tell why replicas have come apart, and whether that does harm."""
    save = torch.save

    @functools.wraps(save)
    def noted(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        path = getattr(f, "name", None) if hasattr(f, "write") else f
        if isinstance(path, (str, os.PathLike)):
            patch_fsdp.refuse_saving_one_shard(obj, os.path.abspath(path))
            diagnostics.replicas.note_file(os.path.abspath(path))
        save(obj, f, *args, **kwargs)

    def note_send(*_: Any, **__: Any) -> None:
        diagnostics.replicas.has_sends = True

    torch.save = torch.serialization.save = noted
    before(ReduceLROnPlateau, "step", lambda plateau, *_, **__: diagnostics.replicas.note_plateau(plateau.optimizer))
    for name in ("send", "recv", "recv_anysource"):
        before(torch.distributed.ProcessGroup, name, note_send)
