"""Gathers evidence of silent mistakes in a job. The kernel compares it, so no collective is run."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from nbddp._compat import user_code
from nbddp._protocol import messages
from nbddp._rank import context
from nbddp._rank.distributed import beside, gradients, roll_call, seeding
from nbddp._rank.link import Link
from nbddp._rank.loop import fingerprints
from nbddp._rank.loop.models import Models
from nbddp._rank.loop.replicas import Replicas
from nbddp._rank.loop.sampler_epochs import SamplerEpochs

_MOST_PASSES = 16  # that are compared, of those that begin at one place in the user's code
_INPUTS_COMPARED_AT = (2, 8)  # forward passes
_PASS = "_nbddp_pass"


@dataclass
class _Pass:
    """One pass over a DataLoader."""

    is_share: bool = False
    is_compared: bool = False  # the ranks' datasets are being compared, and no step may be made before the verdict
    whole: messages.Evidence | None = None  # for a loader that is not known to be sharded
    content: Callable[[], int | None] = lambda: None  # the digest of that one's dataset
    epoch: tuple[tuple[int, int], int] | None = None  # that its DistributedSampler was given
    batch_length: int | None = None
    draws: int = 0
    fed: bool = False
    trained: bool = False

    def feed(self, inputs: Any) -> bool:
        """A model is called during this pass. Says whether that is the first time."""
        if self.fed:
            return False
        self.fed = True
        lengths = {self.batch_length, fingerprints.batch_length(inputs)} - {None}
        if self.draws > 1 or len(lengths) > 1:  # the loop picks this rank's batches or rows itself
            self.whole = None
        return True


@dataclass
class _Dataset:
    """A dataset as it was before its first pass. Since then each rank may have filled a cache with its own share."""

    samples: dict[str, int] | None  # empty once a job has ended with no mistake found; None until it is sharded
    sites: set[Any] = field(default_factory=set)  # of this job's passes


class Diagnostics:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.sampler_epochs = SamplerEpochs()
        self._datasets: dict[int, _Dataset] = {}  # by id, while they live
        self.begin_job(is_cell=False, is_independent=False)

    def begin_job(self, *, is_cell: bool, is_independent: bool) -> None:
        self.replicas = Replicas(self._link.post, is_cell=is_cell)
        gradients.ranks_are_independent = is_independent or os.environ.get("NBDDP_DRIFT_CHECK") == "0"
        self._pass: _Pass | None = None
        self._sites: Counter[Any] = Counter()
        self._forward_passes = 0
        self._inputs: list[int | None] = []

    @property
    def _is_on(self) -> bool:
        return not gradients.ranks_are_independent and roll_call.team_size() > 1

    @property
    def _compares_weights(self) -> bool:
        return self._is_on or self.replicas.is_mirrored

    def end_job(self, found: Models, *, is_whole: bool) -> None:
        """`is_whole` says that the job has finished, or was stopped between two iterations."""
        self._pass = None
        for known in list(self._datasets.values()):
            known.sites.clear()
            if is_whole and known.samples is not None:
                known.samples = {}
        self.replicas.end(found.trained, compares=is_whole and self._compares_weights)
        gradients.end_job()

    def begin_pass(self, batches: Any, loader: Any) -> None:
        """Before a DataLoader's iterator draws its order, or loads anything."""
        this = _Pass()
        setattr(batches, _PASS, this)
        with contextlib.suppress(Exception):  # an odd dataset must cost the check, and not the job
            self._begin(this, loader.dataset, loader.sampler if loader.batch_sampler is None else loader.batch_sampler)

    def _begin(self, this: _Pass, dataset: Any, indices: Any) -> None:
        assert context.current is not None
        sampler = indices if isinstance(indices, DistributedSampler) else getattr(indices, "sampler", indices)
        this.epoch = self.sampler_epochs.give(sampler)
        ours = getattr(dataset, "_nbddp_compares_datasets", getattr(sampler, "_nbddp_compares_datasets", None))
        shares = getattr(sampler, "num_replicas", None) or getattr(indices, "num_processes", None)  # or accelerate's
        this.is_share = ours is not None or shares == context.current.world_size
        plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
        if not self._is_on or ours is False:
            return
        # By all callers' lines, a pass that one rank makes alone is not paired with another rank's next.
        site = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in user_code.frames())
        self._sites[site] += 1
        if self._sites[site] > _MOST_PASSES or site in (known := self._known(dataset)).sites:
            return
        known.sites.add(site)
        key, name = (site[0] if site else None, site[1:], self._sites[site]), type(dataset).__name__
        if this.is_share:
            if known.samples is None:
                known.samples = fingerprints.of_samples(dataset)
            if known.samples:
                self._link.post(messages.Evidence("shards", key, name, known.samples))
                this.is_compared = True
        elif not hasattr(sampler, "num_replicas") and not hasattr(sampler, "_nbddp_of_one_rank"):
            if plain and len(sampler) == len(dataset):
                this.content = functools.cache(lambda: fingerprints.of_dataset(dataset))
            this.whole = messages.Evidence("whole", key, name, None)

    def _known(self, dataset: Any) -> _Dataset:
        if id(dataset) not in self._datasets:
            try:
                weakref.finalize(dataset, self._datasets.pop, id(dataset), None)
            except TypeError:  # a list, say
                return _Dataset(None)
            self._datasets[id(dataset)] = _Dataset(None)
        return self._datasets[id(dataset)]

    def drew(self, batches: Any, batch: Any) -> None:
        this = self._pass = getattr(batches, _PASS, None)
        if this is None:
            return
        this.draws += 1
        beside.batch_rows = fingerprints.batch_length(batch)
        if this.draws == 1:
            self.sampler_epochs.take_back()
            if this.whole is not None:
                with contextlib.suppress(Exception):
                    this.batch_length, this.whole.facts = beside.batch_rows, fingerprints.of_batch(batch)

    def fed(self, wrapper: Any, inputs: Any) -> None:
        """A DDP model is called, with gradients on."""
        self._forward_passes = count = self._forward_passes + 1
        this = self._pass
        is_first = this is not None and this.feed(inputs)
        if (is_first or count <= _INPUTS_COMPARED_AT[-1]) and self._is_on:
            self.replicas.note_wrapper(wrapper)
            if count in _INPUTS_COMPARED_AT and this is None and fingerprints.may_read_weights():
                self._inputs.append(fingerprints.of_batch(inputs, 64))
                if count == _INPUTS_COMPARED_AT[-1] and context.current is not None and context.current.steps:
                    self._link.post(messages.Evidence("inputs", None, "", (self._inputs, user_code.line())))

    def fed_sharded(self, inputs: Any) -> None:
        """A model that `prepare` has sharded over all ranks is called, with gradients on."""
        if (this := self._pass) is not None and this.feed(inputs) and this.whole is not None:
            this.whole.kind = "whole, sharded"

    def before_step(self, optimizer: torch.optim.Optimizer, taken: int, found: Models) -> None:
        """`taken` counts this optimizer's earlier steps."""
        is_on, this = self._is_on, self._pass
        self.replicas.is_mirrored = context.current is not None and context.current.is_mirrored
        if self._compares_weights:
            self.replicas.before_step(optimizer, taken, lambda: found.trained)
        if this is None or (this.trained and taken):
            return
        if is_on:
            with contextlib.suppress(Exception):
                self.replicas.note_data(optimizer, is_share=this.is_share, dataset=this.content)
        if not this.trained:
            this.trained = True
            self._before_first_step(this)

    def _before_first_step(self, this: _Pass) -> None:
        if this.epoch is not None and seeding.sampler_epochs is not None:
            seeding.sampler_epochs[this.epoch[0]] = this.epoch[1] + 1
        if this.fed and this.whole is not None:
            with contextlib.suppress(Exception):
                this.whole.facts = this.content(), this.whole.facts
                self._link.post(this.whole)
                this.is_compared = True
        if this.is_compared and self._is_on:
            roll_call.of_all(("the first step", "data"))  # which is refused if the ranks' evidence shows a mistake
