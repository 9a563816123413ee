"""Gathers evidence of silent mistakes in a job. The kernel compares it, so no collective is run."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from nbddp._compat import internals, library_files
from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import ddp
from nbddp._rank.link import Link
from nbddp._rank.loop import fingerprints
from nbddp._rank.loop.models import Models
from nbddp._transfer.pickling import wrappers
from nbddp._transfer.state import code

_COMPARED_AFTER = (1, 8, 64)  # steps; a warm-up hides the drift at first
_THEN_EVERY = 128  # since layers are unfrozen late
_MOST_DATASETS = 16
_MOST_UNWRAPPED = 48
_FSDP_MARKS = frozenset(["_is_flat_param", "_fsdp_flattened"])

_NO_SET_EPOCH = (
    "A DistributedSampler gave the same order in two epochs. Call sampler.set_epoch(epoch) before each, or use "
    "nbddp.loader."
)


@dataclass
class _Pass:
    """One pass over a DataLoader."""

    order: Any = None  # all that the order of a shuffling DistributedSampler depends on
    whole: messages.Evidence | None = None  # for a loader that is not known to be sharded
    is_share: bool = False
    batch_length: int | None = None
    draws: int = 0
    fed: bool = False
    trained: bool = False


class Diagnostics:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._orders: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()  # by optimizer
        self._epoch_set: weakref.WeakSet[Any] = weakref.WeakSet()  # samplers
        self.reset()

    def reset(self) -> None:
        self._pass: _Pass | None = None
        self._datasets: set[int] = set()
        self._sites: Counter[tuple[str, int]] = Counter()
        self._unsynced = False  # the last pass through a DDP model kept its gradients to itself
        self._synced_passes = 0  # the same on all ranks, whatever one of them trains by itself
        self._on_purpose = False
        self._optimizers = 0  # with unwrapped parameters
        self._first_samples: weakref.WeakKeyDictionary[Any, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()
        self._said = False

    def drew(self, batches: Any, batch: Any) -> None:
        if internals.find(batches, "_num_yielded") == 1:
            batches._nbddp_pass = _Pass()
            with contextlib.suppress(Exception):  # an odd dataset must cost the check, and not the job
                self._begin(batches._nbddp_pass, batches, batch)
        self._pass = getattr(batches, "_nbddp_pass", None)
        if self._pass is not None:
            self._pass.draws += 1

    def _begin(self, this: _Pass, batches: Any, batch: Any) -> None:
        assert context.current is not None
        dataset, indices = internals.find(batches, "_dataset"), internals.find(batches, "_index_sampler")
        if dataset is None or indices is None:
            return
        size = context.current.world_size
        sampler = indices if isinstance(indices, DistributedSampler) else getattr(indices, "sampler", indices)
        if type(sampler) is DistributedSampler and sampler.shuffle and sampler not in self._epoch_set:
            this.order = len(dataset), sampler.seed, sampler.epoch
        shares = getattr(sampler, "num_replicas", None) or getattr(indices, "num_processes", None)  # or accelerate's
        this.is_share = hasattr(sampler, "_nbddp_of_one_rank") or shares == size
        if size == 1 or id(dataset) in self._datasets or len(self._datasets) >= _MOST_DATASETS:
            return
        self._datasets.add(id(dataset))
        site = _user_line()
        self._sites[site] += 1
        key, name = (site, self._sites[site]), type(dataset).__name__
        if this.is_share:
            self._link.post(messages.Evidence("shards", key, name, fingerprints.of_samples(dataset)))
        elif not hasattr(dataset, "_nbddp_of_one_rank") and not hasattr(sampler, "num_replicas"):
            plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
            content = fingerprints.of_dataset(dataset) if plain and len(sampler) == len(dataset) else None
            this.whole = messages.Evidence("whole", key, name, (content, fingerprints.of_batch(batch)))
            this.batch_length = fingerprints.batch_length(batch)

    def epoch_set(self, sampler: Any) -> None:
        self._epoch_set.add(sampler)

    def fed(self, wrapper: Any, inputs: Any) -> None:
        """A DDP model is called, with gradients on."""
        this, self._unsynced = self._pass, not wrapper.require_backward_grad_sync
        self._synced_passes += not self._unsynced
        if this is not None and not this.fed:
            this.fed = True
            lengths = {this.batch_length, fingerprints.batch_length(inputs)} - {None}
            if this.draws > 1 or len(lengths) > 1:  # the loop picks this rank's batches or rows itself
                this.whole = None

    def before_step(self, optimizer: torch.optim.Optimizer, taken: int, found: Models) -> None:
        """`taken` counts this optimizer's earlier steps."""
        this = self._pass
        if this is not None and not this.trained:
            this.trained = True
            if this.fed and this.whole is not None:
                self._link.post(this.whole)
            if this.order is not None:
                self._check_order(self._orders.setdefault(optimizer, set()), this.order)
        self._on_purpose |= self._unsynced  # local SGD
        if (taken in _COMPARED_AFTER or not taken % _THEN_EVERY) and not self._on_purpose:
            assert context.current is not None
            if context.current.world_size > 1 and os.environ.get("NBDDP_DRIFT_CHECK") != "0" and _may_read_weights():
                self._sample_unwrapped(optimizer, found.trained, taken)
                self._sample_weights(optimizer, found.trained if taken else {}, taken)

    def _sample_unwrapped(self, optimizer: Any, trained: Mapping[nn.Module, str], steps: int) -> None:
        """The parameters that no DDP keeps equal, as they were before the first step and as they are now."""
        stepped = [each for group in optimizer.param_groups for each in group["params"]]
        wrapped = ddp.parameters_in_wrappers().union(
            id(each) for model in trained for each in _meant_to_be_equal(model)
        )
        plain = [each for each in stepped if id(each) not in wrapped and _is_whole(each)]
        chosen = plain[:: len(plain) // _MOST_UNWRAPPED + 1]
        samples = [fingerprints.of_weights([each], 8) for each in chosen]
        if not steps:
            self._optimizers += bool(chosen)
            self._first_samples[optimizer] = self._optimizers, samples
        elif chosen and len((first := self._first_samples.get(optimizer, (0, [])))[1]) == len(samples):
            names = {id(value): name for name, value in code.namespace().items() if type(value) is nn.Parameter}
            names.update(
                {id(each): f"{name}.{key}" for model, name in trained.items() for key, each in model.named_parameters()}
            )
            labels = [names.get(id(each), f"a parameter of shape {tuple(each.shape)}") for each in chosen]
            key = first[0], steps, tuple(tuple(each.shape) for each in chosen)
            # An optimizer that shards by itself steps flat tensors, which are in no model.
            on_shares = self._pass is not None and self._pass.is_share and all(id(each) in names for each in chosen)
            is_one_model = on_shares or any(id(each) in wrapped for each in stepped)
            self._link.post(messages.Evidence("apart", key, "", (labels, is_one_model, first[1], samples)))

    def _check_order(self, earlier: set[Any], order: Any) -> None:
        if order in earlier and not self._said and context.current is not None and context.current.rank == 0:
            self._said = True
            self._link.post(messages.Note(_NO_SET_EPOCH))
        earlier.add(order)

    def _sample_weights(self, optimizer: Any, trained: Mapping[nn.Module, str], steps: int) -> None:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for model, name in trained.items():
            places = {at: each for at, each in enumerate(_meant_to_be_equal(model)) if id(each) in stepped}
            if shared := list(places.values()):
                which = hash(tuple(places))  # ZeRO's inner optimizer steps other ones on each rank
                key = name, which, steps, self._synced_passes
                self._link.post(messages.Evidence("drift", key, name, fingerprints.of_weights(shared)))


def _is_whole(parameter: Any) -> bool:
    """As opposed to a shard of FSDP's."""
    is_shard = type(parameter) not in (nn.Parameter, torch.Tensor) or not _FSDP_MARKS.isdisjoint(vars(parameter))
    return not is_shard and parameter.requires_grad


def _may_read_weights() -> bool:
    """Not under a hook for local SGD, not under Join, whose ranks count apart, nor in a CUDA graph."""
    hooks = (getattr(hook, "__name__", "") for each in ddp.live() for hook, _ in ddp.comm_hooks(each))
    capturing = accelerator.is_capturing(accelerator.current())
    joins = any(internals.find(each, "_join_config.enable") for each in ddp.live())
    return not capturing and not joins and not any("localSGD" in name for name in hooks)


def _meant_to_be_equal(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        local = vars(module).get(wrappers.LOCAL)
        if local is not None and local.replicated:
            ignored = internals.find(module, "_ddp_params_and_buffers_to_ignore", ())
            for name, parameter in module.named_parameters():
                if parameter.requires_grad and name not in ignored and type(parameter) is nn.Parameter:
                    yield parameter


def _user_line() -> tuple[str, int]:
    frame: Any = sys._getframe()
    while frame.f_back is not None and library_files.is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
