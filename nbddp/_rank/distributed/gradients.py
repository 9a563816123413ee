"""Averages the gradients that DDP leaves out.

DDP averages a backward pass only if its own `forward` ran outside `no_sync`, and only its model's parameters. For a
prepared model this averages the rest by the end of `backward()`, so that clipping sees the result: a pass through the
bare model or one of its methods, and the parameters beside it. For any DDP model it averages, before a step, what
`no_sync` has left. A plain step runs no collective of this module's.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp._compat import internals, user_code
from nbddp._rank import context
from nbddp._rank.distributed import beside, beside_shards, roll_call, tensor_collectives
from nbddp._transfer.pickling import wrappers

AVERAGER = "_nbddp_averager"
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "optimizer_overlap_hooks")

ranks_are_independent = False  # the job has said so, and only DDP itself averages


class Averager:
    """One for each build of a DDP wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._local = weakref.ref(wrapper), weakref.ref(wrappers.local_of(wrappers.unwrap(wrapper)))
        self.is_prepared = dist.get_world_size(wrapper.process_group) > 1 and isinstance(wrapper, wrappers.Transparent)
        named = dict(wrapper.module.named_parameters())
        self.places = {id(each): at for at, each in enumerate(named.values())}
        kept = [each for name, each in named.items() if name not in wrapper.parameters_to_ignore]
        self._trainable = [each for each in kept if each.requires_grad and beside.is_whole(each)]
        self.frozen = [each for each in kept if not each.requires_grad and each.is_floating_point()]
        self.has_news = self.is_prepared  # of optimizers
        self._watch: beside.Watch | None = None
        self._beside: beside.Watch | None = None
        self._armed = [0] * (len(self._trainable) + 1)  # the last is the count of DDP's synced forward passes
        self._missed: set[int] = set()
        self._by_ddp = self._is_beside_reached = False
        self._is_deferred = False  # the last forward pass was under no_sync, and there has been no step since
        self._accumulates = False  # the last synced pass ended such passes
        self._is_left_to_ddp = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def covered(self) -> set[int]:
        return {*self.places, *map(id, self._beside.parameters if self._beside is not None else ())}

    def watch(self) -> None:
        armed, this = self._armed, weakref.ref(self)

        def hook_for(at: int) -> Callable[..., None]:
            def hook(*_: Any) -> None:
                by_ddp, armed[at] = armed[at] != armed[-1], armed[-1]
                if (_team.follows_ddp or not by_ddp) and (averager := this()) is not None:
                    averager._note_gradient(at, by_ddp)

            return hook

        self._watch = beside.Watch(self._trainable, hook_for)

    def give_way(self, newer: Averager) -> None:
        """Another wrapper was built, which may have some of these parameters.

        What lies beside this one is found anew. This one may be garbage, which each rank collects at another time.
        """
        if not newer.places.keys().isdisjoint(self.places):
            self._watch = None
        self._beside, self.has_news = None, self.is_prepared

    def end_job(self) -> None:
        self._beside, self.has_news = None, self.is_prepared
        self._missed.clear()
        self._accumulates = self._by_ddp = self._is_beside_reached = False

    def expect_ddp(self) -> None:
        """DDP's reducer will take each parameter's next gradient."""
        self._armed[-1] += 1

    def before_forward(self) -> None:
        """So that the very first pass has rank 0's values of the parameters beside the model."""
        self.has_news = False
        _team.find_optimizers()
        _team.watch_outsiders()
        self._take_up(_team.outsiders.sharing_with(self.places))

    def forwarded(self, wrapper: Any) -> None:
        """DDP's forward pass has run, with gradients on."""
        if wrapper.require_backward_grad_sync:
            self._armed[-1] += 1
            self._accumulates, self._is_deferred = self._is_deferred, False
            if wrapper.static_graph:  # it may take several gradients of one parameter
                self._is_left_to_ddp = True
                _team.waiting[self] = None
            elif wrapper.find_unused_parameters:
                _team.follows_ddp = True
        else:
            self._is_deferred = True
            _team.waiting[self] = None
        if self._watch is None and self.is_prepared:
            self.watch()

    def _note_gradient(self, at: int, by_ddp: bool) -> None:
        if by_ddp or self._is_left_to_ddp:
            self._by_ddp = True
        else:
            self._missed.add(at)
        _team.finish_at_the_end()

    def finish_backward(self) -> None:
        missed, by_ddp, is_beside_reached = self._missed, self._by_ddp, self._is_beside_reached
        self._missed, self._by_ddp, self._is_beside_reached = set(), False, False
        if (wrapper := self._wrapper()) is None or not (missed or by_ddp or is_beside_reached):
            return
        if by_ddp and wrapper.find_unused_parameters:
            self._armed[:-1] = [self._armed[-1]] * len(self._trainable)
        if missed:
            wrapper._note_bare_backward()
        with_the_model = bool(missed or by_ddp)
        if not self._averages(wrapper):
            return
        if not by_ddp and (self._is_deferred or not wrapper.require_backward_grad_sync):
            self._is_deferred = True
            _team.waiting[self] = None
            return
        if not by_ddp and (missed or is_beside_reached) and not _team.all_are_here():
            return
        if self.has_news and with_the_model:
            self.before_forward()
        _team.has_trained |= with_the_model
        if _team.outsiders.any_reached and with_the_model:
            self._take_up(_team.outsiders.reached(with_the_model=True))
        self._average(wrapper, missed)
        if missed:
            wrapper._share_buffers()

    def _take_up(self, optimizers: list[torch.optim.Optimizer]) -> None:
        wrapper, local = self._wrapper(), self._local()
        if optimizers and local is not None and local.replicated and self._averages(wrapper):
            taken = _team.outsiders.take_up(optimizers, must_be_equal=False)
            self._keep_beside([*(self._beside.parameters if self._beside is not None else ()), *taken])
            _team.watch_outsiders()

    def _keep_beside(self, parameters: Iterable[torch.Tensor]) -> None:
        this = weakref.ref(self)

        def hook(*_: Any) -> None:
            if (averager := this()) is not None:
                averager._is_beside_reached = True
                _team.finish_at_the_end()

        kept = [each for each in parameters if each.requires_grad]
        self._beside = beside.Watch(kept, lambda _: hook) if kept else None

    def _average(self, wrapper: Any, places: Iterable[int]) -> None:
        if chosen := set(places):
            wanted = [at in chosen for at in range(len(self._trainable))]
            tensor_collectives.average_gradients(self._trainable, wanted, wrapper.process_group)
        if self._beside is not None:
            outside = self._beside.parameters
            tensor_collectives.average_gradients(outside, [True] * len(outside), wrapper.process_group)

    def _averages(self, wrapper: Any) -> bool:
        is_automatic = context.current is not None and context.current.is_mirrored  # which averages by itself
        return not (ranks_are_independent or is_automatic or steps_alone(wrapper))

    def settle(self, parameters: set[int], *, is_a_step: bool) -> None:
        """Before these parameters' gradients are used. It averages what `no_sync` has left, unless that is meant."""
        wrapper = self._wrapper()
        if wrapper is not None and parameters.isdisjoint(self.covered):
            return
        is_deferred = self._is_deferred
        is_meant = wrapper is None or not (wrapper.require_backward_grad_sync or self._accumulates)
        if is_a_step or not is_meant:
            self._is_deferred = False
        if is_a_step:
            self._is_left_to_ddp = False
            del _team.waiting[self]
        if not is_deferred or wrapper is None or dist.get_world_size(wrapper.process_group) == 1:
            return
        if not is_meant and self._averages(wrapper) and _team.all_are_here():
            if self.has_news:
                self.before_forward()
            self._take_up(_team.outsiders.reached(with_the_model=True) if self.is_prepared else [])
            self._average(wrapper, range(len(self._trainable)))
        elif is_a_step and is_meant and (local := self._local()) is not None:
            local.steps_alone = True


def steps_alone(wrapper: Any) -> bool:
    """Whether its ranks are meant to make steps of their own: under Join, or with a hook such as local SGD's."""
    if internals.find(wrapper, "_join_config.enable"):
        return True
    hooks = (hook for hook, _ in internals.find(wrapper, "_comm_hooks", ()))
    return any(not str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS) for hook in hooks)


class _Team:
    """All averagers of this process, in the same order on every rank."""

    def __init__(self) -> None:
        self.averagers: weakref.WeakKeyDictionary[Averager, None] = weakref.WeakKeyDictionary()
        self.waiting: weakref.WeakKeyDictionary[Averager, None] = weakref.WeakKeyDictionary()  # for a step
        self.is_watching_steps = False
        self.begin_job()

    def begin_job(self) -> None:
        self.outsiders = beside.Outsiders(self.finish_at_the_end)
        self.follows_ddp = False  # also the backward passes that DDP averages must be finished here
        self.has_trained = False  # a prepared model, on all ranks
        self.apart: list[beside.Watch] = []  # parameters with a backward pass of their own, or beside a sharded model
        self._reached_apart: set[int] = set()
        self.in_sharded: set[int] = set()  # the ids of the parameters of the sharded models that were called
        self.seen_sharded: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # since the last news of optimizers
        self.is_sharded_pass = False  # the next backward pass is through one of them
        self._task = -1
        self._lines: dict[tuple[Any, ...], bool] = {}

    @property
    def prepared(self) -> list[Averager]:
        return [each for each in self.averagers if each.is_prepared]

    def find_optimizers(self) -> None:
        """Outside a launch nothing says when one is made."""
        if context.current is None:
            for obj in gc.get_objects():
                if issubclass(type(obj), torch.optim.Optimizer) and "param_groups" in vars(obj):
                    self.outsiders.add(obj)

    def watch_outsiders(self) -> None:
        if (self.prepared or self.in_sharded) and not ranks_are_independent:
            self.follows_ddp |= self.outsiders.watch(covered() | self.in_sharded)

    def finish_at_the_end(self) -> None:
        """Of the backward pass that is running."""
        task = internals.find(torch, "_C._current_graph_task_id", int)()
        queue = internals.find(torch, "autograd.Variable._execution_engine.queue_callback")
        if task != self._task and queue is not None:
            self._task = task
            queue(self._finish)

    def _finish(self) -> None:
        for averager in self.prepared:
            averager.finish_backward()
        is_sharded, self.is_sharded_pass = self.is_sharded_pass, False
        if (self.has_trained or is_sharded) and self.outsiders.any_reached:
            found = self.outsiders.reached(with_the_model=is_sharded)
            self.keep_apart(self.outsiders.take_up(found, must_be_equal=not is_sharded), is_reached=True)
        reached, self._reached_apart = sorted(self._reached_apart), set()
        if reached and self.all_are_here():
            parameters = [each for at in reached for each in self.apart[at].parameters]
            tensor_collectives.average_gradients(parameters, [True] * len(parameters), None)

    def keep_apart(self, parameters: list[torch.Tensor], *, is_reached: bool) -> None:
        at = len(self.apart)

        def hook(*_: Any) -> None:
            self._reached_apart.add(at)
            self.finish_at_the_end()

        if self.in_sharded and any(each.dim() for each in parameters):
            beside_shards.begin()
        if parameters:
            self.apart.append(beside.Watch(parameters, lambda _: hook))
            if is_reached:
                self._reached_apart.add(at)
            self.watch_outsiders()

    def all_are_here(self) -> bool:
        """Whether all ranks come by these lines, and not one alone, as for a saliency map. It is asked once."""
        lines = tuple((frame.f_code.co_name, frame.f_lineno) for frame in user_code.frames())
        if lines not in self._lines:
            self._lines[lines] = roll_call.of_all(("backward()", lines)) is not None
        return self._lines[lines]


_team = _Team()


def attach(wrapper: Any) -> None:
    """For each build of a DDP wrapper."""
    detach(wrapper)
    averager = vars(wrapper)[AVERAGER] = Averager(wrapper)
    for older in list(_team.averagers):
        older.give_way(averager)
    _team.averagers[averager] = None
    for watch in _team.apart:
        if not averager.places.keys().isdisjoint(map(id, watch.parameters)):
            watch.close()
    if averager.is_prepared:
        averager.watch()
    _team.watch_outsiders()
    if context.current is None and not _team.is_watching_steps:
        _team.is_watching_steps = True
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda optimizer, *_: before_step(optimizer)))


def of(wrapper: Any) -> Averager:
    """One that torchrun's own code has built has none yet."""
    if vars(wrapper).get(AVERAGER) is None:
        attach(wrapper)
    averager: Averager = vars(wrapper)[AVERAGER]
    return averager


def detach(wrapper: Any) -> None:
    if (averager := vars(wrapper).pop(AVERAGER, None)) is not None:
        averager.give_way(averager)
        _team.averagers.pop(averager, None)
        _team.waiting.pop(averager, None)


def before_sharded_forward(model: torch.nn.Module) -> None:
    """With gradients on. FSDP averages only the model's own parameters, and of those no scalar."""
    _team.is_sharded_pass = True
    if model not in _team.seen_sharded and roll_call.team_size() > 1:
        _team.seen_sharded.add(model)
        places = {id(each): at for at, each in enumerate(model.parameters()) if each.dim()}
        _team.in_sharded.update(places)
        _team.find_optimizers()
        _team.watch_outsiders()
        taken = _team.outsiders.take_up(_team.outsiders.sharing_with(places), must_be_equal=False)
        _team.keep_apart(taken, is_reached=False)


def covered() -> set[int]:
    """The ids of the parameters whose gradients are averaged, by DDP or here."""
    apart = {id(each) for watch in _team.apart for each in watch.parameters}
    return apart.union(*(each.covered for each in list(_team.averagers)))


def note_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """It is new to the job, or has a new group."""
    _team.outsiders.add(optimizer)
    _team.seen_sharded.clear()
    for averager in _team.prepared:
        averager.has_news = True
    _team.watch_outsiders()


def before_step(optimizer: torch.optim.Optimizer) -> None:
    _team.is_sharded_pass = False
    if context.current is None and optimizer not in _team.outsiders:
        note_optimizer(optimizer)
    if _team.waiting:
        settle(beside.parameters_of(optimizer), is_a_step=True)
    if _team.follows_ddp:
        _team.outsiders.note_step(optimizer)


def is_anything_unsettled() -> bool:
    return bool(_team.waiting)


def settle(parameters: Iterable[torch.Tensor], *, is_a_step: bool = False) -> None:
    """Before their gradients are clipped, unscaled or stepped with."""
    ids = set(map(id, parameters))
    for averager in [each for each in _team.averagers if each in _team.waiting]:
        averager.settle(ids, is_a_step=is_a_step)


def end_job() -> None:
    """What lies beside a model is found again by the next job that reaches it."""
    for averager in list(_team.averagers):
        averager.end_job()
    beside_shards.end_job()
    _team.begin_job()
