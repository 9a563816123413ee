"""`prepare`, and the wrappers that it returns."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any, Never

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat import internals
from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._rank.distributed import beside, ddp, gradients, tensor_collectives
from nbddp._rank.loop import fingerprints
from nbddp._rank.sharded import blocks, fsdp_internals, pass_hooks, sharder
from nbddp._training import batch_norm, buckets, materializing, positions, ranks
from nbddp._training.batches import to_device
from nbddp._transfer.pickling import wrappers

_PLAIN_OPTIONS = {"device_ids", "find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"}


class _Prepared(wrappers.Transparent):
    """Looks like the model inside: the same attributes, and the same keys in its state dict."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # DDP asks whether it has some private attributes of its own, and the model must not answer.
            if name == "module" or name.startswith("__") or "_ready" not in vars(self):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `net.temperature = 0.5` would otherwise be read back from the wrapper, and never reach the model.
        is_own = "_ready" not in vars(self) or name in vars(self) or name == "module" or name.startswith("_")
        if is_own:
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def register_buffer(self, *args: Any, **kwargs: Any) -> None:
        wrappers.unwrap(self).register_buffer(*args, **kwargs)

    def register_parameter(self, *args: Any, **kwargs: Any) -> None:
        wrappers.unwrap(self).register_parameter(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save(net)` and `copy.deepcopy(net)` give the bare model, which needs no process group."""
        return wrappers.unwrap, (self.module,)

    def _reduce_for_ranks(self) -> tuple[Any, ...]:
        return _arrive, (self.module, self._asked)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return wrappers.unwrap(self).state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        bare = wrappers.unwrap(self)
        for prefix in ("module.", "_orig_mod.", "module."):
            if state_dict and prefix[:-1] not in bare._modules and all(key.startswith(prefix) for key in state_dict):
                state_dict = state_dict.copy()
                nn.modules.utils.consume_prefix_in_state_dict_if_present(state_dict, prefix)
        return bare.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        """Inside another module: give the keys the path that the loader is about to walk."""
        path, inner = "", self
        while (deeper := wrappers.inner_of(inner)) is not None:
            path, inner = path + next(iter(inner._modules)) + ".", deeper
        own = "module" in inner._modules
        for key in [key for key in state_dict if key.startswith(prefix)]:
            rest = key.removeprefix(prefix)
            rest = rest if own else rest.removeprefix("module.").removeprefix("_orig_mod.")
            state_dict[prefix + path + rest] = state_dict.pop(key)
        versions = internals.find(state_dict, "_metadata", {})
        for name, metadata in list(versions.items()):
            if f"{name}.".startswith(prefix):
                versions[f"{prefix}{path}{f'{name}.'.removeprefix(prefix)}"[:-1]] = metadata


class Distributed(_Prepared, DistributedDataParallel):
    _nbddp_averager: gradients.Averager  # set at each build

    def __init__(self, module: nn.Module, **options: Any) -> None:
        if ddp.CAN_SKIP_SYNC and options.keys() <= _PLAIN_OPTIONS and materializing.is_large_and_on_the_cpu(module):
            materializing.take_rank_zeros(module, {})  # DDP would send all, and a frozen base would be shared no more
            options = {**options, "init_sync": False}
        DistributedDataParallel.__init__(self, module, **options)
        if not hasattr(Distributed._after_forward, "__wrapped__"):  # as a decorator, it would import the compiler
            for name in ("_before_forward", "_after_forward"):
                setattr(Distributed, name, torch.compiler.disable(getattr(Distributed, name)))
        self.training = module.training
        self._ready = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            if self._nbddp_averager.has_news or self._nbddp_averager.frozen:
                self._before_forward((inputs, kwargs))
            output = DistributedDataParallel.forward(self, *inputs, **kwargs)
            self._after_forward()
            return output
        # DDP would broadcast the buffers, and hang when one rank evaluates alone or has a batch more.
        if self.device_ids:
            inputs, kwargs = to_device((inputs, kwargs), self.device)
        return self.module(*inputs, **kwargs)

    def _before_forward(self, inputs: Any) -> None:
        if any(each.requires_grad for each in gradients.of(self).frozen) and not gradients.steps_alone(self):
            ddp.rebuild(self)  # DDP knows only the parameters that were trainable when it was built
        if (averager := gradients.of(self)).has_news:
            beside.batch_rows = fingerprints.batch_length(inputs)
            averager.before_forward()

    def _note_bare_backward(self) -> None:
        positions.latest_batch.used = True

    def _share_buffers(self) -> None:
        """After a pass that did not come by `forward`."""
        broadcast = internals.find(self, "_distributed_broadcast_coalesced")
        buffers = [each.data for name, each in self.module.named_buffers() if name not in self.parameters_to_ignore]
        if buffers and broadcast is not None and self.broadcast_buffers:
            broadcast(buffers, self.broadcast_bucket_size, 0)

    def _after_forward(self) -> None:
        """Share rank 0's BatchNorm statistics now, and not before the next pass, which may be an evaluation's."""
        positions.latest_batch.used = True
        self._nbddp_averager.forwarded(self)
        if not self.will_sync_module_buffers() or hasattr(self, "buffer_hook"):
            return
        broadcast = internals.find(self, "_distributed_broadcast_coalesced")
        if broadcast is None or internals.find(self, "_join_config.enable", True):
            return  # DDP's own way holds
        buffers = {name: each for name, each in self.module.named_buffers() if name not in self.parameters_to_ignore}
        statistics = batch_norm.statistics_in(buffers)
        if statistics:
            broadcast(statistics, self.broadcast_bucket_size, 0)
            self.require_forward_param_sync = len(statistics) < len(buffers)


class Alone(_Prepared):
    """For one process, and for a model with nothing to train. Once neither holds, it hands over to DDP.

    That happens when the notebook prepares a model and then launches, or when a frozen model is unfrozen.
    """

    def __init__(self, module: nn.Module, **asked: Any) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._asked = asked
        self._ready = True

    def _distributed(self) -> Any:
        wrapper = wrappers.local_of(wrappers.unwrap(self)).wrapper
        if isinstance(wrapper, (Distributed, Sharded)) and wrapper.module is self.module:
            return wrapper
        needs_it = ranks.team()[1] > 1 and any(parameter.requires_grad for parameter in self.module.parameters())
        is_to_shard = ranks.team()[1] > 1 and self._asked.get("shard")
        return prepare(self.module, **self._asked) if is_to_shard or (needs_it and torch.is_grad_enabled()) else None

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if (distributed := self._distributed()) is not None:
            return distributed(*inputs, **kwargs)
        if torch.is_grad_enabled():
            positions.latest_batch.used = True
        first = next(self.module.parameters(), None)
        if first is not None and accelerator.is_device(first.device):
            inputs, kwargs = to_device((inputs, kwargs), first.device)  # as DDP does
        return self.module(*inputs, **kwargs)

    def no_sync(self) -> Any:
        return contextlib.nullcontext() if (distributed := self._distributed()) is None else distributed.no_sync()

    def join(self, **options: Any) -> Any:
        return contextlib.nullcontext() if (distributed := self._distributed()) is None else distributed.join(**options)


class Sharded(_Prepared):
    """For a model that `fully_shard` has sharded. FSDP's methods, such as `unshard`, are the model's and so its own."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._ready = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        output = self.module(*inputs, **kwargs)
        if not torch.is_grad_enabled():
            self.reshard()  # FSDP waits for a backward pass, and till then `parameters()` would give gathered copies
        return output

    def _before_sharded_pass(self, inputs: Any) -> None:
        model = wrappers.unwrap(self)
        gradients.before_sharded_forward(model)
        applied = wrappers.local_of(model).sharding
        if context.current is not None and applied is not None and applied.sharding.spans(ranks.world_size()):
            context.current.note_sharded_pass(inputs)

    def _after_sharded_pass(self) -> None:
        positions.latest_batch.used = True
        batch_norm.share_statistics(self.module)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing. FSDP would hold the whole gradient on each rank, and a step right after would miss it."""
        return contextlib.nullcontext()


def _arrive(module: nn.Module, asked: dict[str, Any]) -> Alone:
    wrapper = Alone(module, **asked)
    if context.current is not None and context.current.device != accelerator.CPU and not asked.get("shard"):
        module.to(context.current.device)
    return wrapper


class Parallel(_Prepared, nn.DataParallel[nn.Module]):
    def __init__(self, module: nn.Module, **asked: Any) -> None:
        nn.DataParallel.__init__(self, module)
        self._asked = asked
        self.training = module.training
        self._ready = True

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


_THE_REST = "An optimizer needs no preparing, and nbddp.loader shards a dataset."
_DDP_OPTIONS = set(inspect.signature(DistributedDataParallel).parameters) - {"module"}


def prepare(
    module: Any,
    *_: Never,
    shard: Any = False,
    weights: str | os.PathLike[str] | None = None,
    sync_batchnorm: bool = False,
    data_parallel: bool = False,
    **options: Any,
) -> Any:
    """Move a model to this rank's device and wrap it in DistributedDataParallel, or shard it over the ranks.

    Every gradient is then averaged: also of a pass through the model itself or one of its methods, and of the
    parameters that train beside it. Calling the result is fastest, as its averaging overlaps with the backward pass.

    The parameters stay the same objects, so an optimizer made earlier still works. The result has the
    model's attributes and state dict keys, and `.module` is the bare model. Preparing a model again gives
    the same wrapper, rebuilt if the trainable parameters or the options changed. Under `torch.no_grad()`
    a forward pass involves no other rank. A model with nothing to train gets rank 0's values.

    An object with a `distribute_models(update)` method chooses what to wrap: it calls `update(submodule)`
    and keeps the result.

    shard: give each rank only its part of the parameters, by torch's `fully_shard`. True finds the model's blocks, or
        give their classes. Every pass then involves all ranks. The parameters are new objects, which the optimizers
        that have the old ones take over, with their state. Alone in the kernel it has no effect.
    weights: load these first: a safetensors file, a folder of them, or a checkpoint or a run's folder of nbddp's. The
        model may then be on the meta device, and with `shard` each rank reads only its part.
    sync_batchnorm: compute BatchNorm's statistics over all ranks. It needs GPUs.
    data_parallel: outside a launch, use DataParallel on all GPUs and not just one.
    options: passed on to DistributedDataParallel, such as `find_unused_parameters=True`, or with `shard` to
        `fully_shard`, such as `mp_policy` and `offload_policy`.
    """
    if _:
        raise TypeError(f"prepare takes one model at a time: net = nbddp.prepare(model). {_THE_REST}")
    _check_options(options, choice := blocks.choice_from(shard))
    asked = {"shard": shard, "sync_batchnorm": sync_batchnorm, **options}
    while isinstance(module, (wrappers.Transparent, DistributedDataParallel, nn.DataParallel)):
        module = module.module
    if callable(getattr(module, "distribute_models", None)):
        if weights is not None:
            raise TypeError("weights is for one model. Pass it to prepare in this object's distribute_models.")
        if isinstance(module, nn.Module) and choice is None:
            module.to(ranks.device())
        module.distribute_models(lambda inner: prepare(inner, data_parallel=data_parallel, **asked))
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(f"prepare takes one torch.nn.Module, not a {type(module).__name__}. {_THE_REST}")
    if any(map(nn.parameter.is_lazy, module.parameters())) and ranks.team()[1] > 1:
        raise ValueError("This model has lazy layers with no weights yet. Run one batch through it before prepare.")

    is_alone = context.current is not None and context.current.has_all_the_data
    if (
        is_alone
        and (known := wrappers.local_of(wrappers.unwrap(module)).wrapper) is not None
        and known.module is module
    ):
        return known  # a map calls this for each item
    device, bare = ranks.device(), wrappers.unwrap(module)
    if context.current is not None and wrappers.local_of(wrappers.unwrap(module)).wrapper is None:
        context.current.reclaim()
    values = materializing.find_values(bare, weights) if weights is not None or _has_meta(bare) else {}
    has_team = (
        not is_alone and ranks.join_group() and (device == accelerator.CPU or accelerator.traits().has_collectives)
    )
    if has_team and (choice is not None or fsdp_internals.is_unit(bare)):
        if sync_batchnorm:
            batch_norm.synchronize(module, device)
        _shard(bare, None if choice is None else sharder.Sharding(choice, options), values)
        return _wrap(module, Sharded, {})
    if values or _has_meta(bare):
        materializing.load_buffers(bare, values, device)
        materializing.load_parameters(bare, values, device)
    module.to(device)
    if not has_team:
        spread = data_parallel and not is_alone and accelerator.count() > 1
        return _wrap(module, Parallel if spread else Alone, asked)
    if sync_batchnorm:
        batch_norm.synchronize(module, device)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        tensor_collectives.broadcast_values([*module.parameters(), *module.buffers()])
        return _wrap(module, Alone, asked)
    return _wrap(module, Distributed, {"device_ids": None if device == accelerator.CPU else [device], **options})


def _check_options(options: dict[str, Any], choice: blocks.Choice | None) -> None:
    whose, known = ("DDP", _DDP_OPTIONS) if choice is None else ("fully_shard", sharder.option_names())
    if not (unknown := options.keys() - known):
        return
    if choice is None and min(unknown) in sharder.option_names():
        raise TypeError(f"{min(unknown)} is an option of fully_shard. Pass shard=True with it.")
    raise TypeError(f"prepare has no option {min(unknown)!r}. {whose}'s are: {', '.join(sorted(known))}.")


def _has_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in (*model.parameters(), *model.buffers()))


def _shard(model: nn.Module, sharding: sharder.Sharding | None, values: materializing.Values) -> None:
    """With no `sharding`, the model stays sharded as it is."""
    device, local = ranks.device(), wrappers.local_of(model)
    if sharding is None or sharder.is_done(model, sharding):
        pass_hooks.follow(model)
        materializing.load_buffers(model, values, device)
        return materializing.load_parameters(model, values, device)
    sharder.check(model, sharding)
    if sharding.spans(ranks.world_size()):
        materializing.take_rank_zeros(model, values)
    if isinstance(local.wrapper, DistributedDataParallel):
        ddp.release(local.wrapper)
        local.wrapper, local.replicated = None, False
    materializing.load_buffers(model, values, device)
    sharder.shard(model, sharding, device, values)
    materializing.load_parameters(
        model, {id(each): values[id(each)] for each in model.parameters() if id(each) in values}, device
    )


def _wrap(module: nn.Module, cls: type[_Prepared], options: dict[str, Any]) -> _Prepared:
    local = wrappers.local_of(wrappers.unwrap(module))
    wrapper = local.wrapper
    if type(wrapper) is not cls:
        if isinstance(wrapper, DistributedDataParallel):
            ddp.release(wrapper)
        wrapper = local.wrapper = cls(module, **options)
        ddp.note_built(wrapper, options)
    elif isinstance(wrapper, DistributedDataParallel):
        ddp.refit(wrapper, module, options)
    else:
        wrapper.module = module
        vars(wrapper).update(_asked=options)
    if isinstance(wrapper, DistributedDataParallel):
        buckets.lay_out(wrapper)
    positions.latest_batch.is_followed |= cls is not Parallel and any(
        each.requires_grad for each in module.parameters()
    )
    assert isinstance(wrapper, _Prepared)
    if hasattr(module, "dim"):
        vars(wrapper).pop("dim", None)  # DDP has no use for its own, which would hide the model's
    return wrapper
