"""Within a split call, the operations of torch's that look at all rows do so over all ranks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbddp._rank.auto.compiling import only_inlined
from nbddp._rank.distributed import summing

_BY_TARGET = (functional.cross_entropy, functional.nll_loss)
_OTHER_LOSSES = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "gaussian_nll_loss"),
    *("hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "smooth_l1_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss", "poisson_nll_loss"),
    *("soft_margin_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss", "ctc_loss"),
)
_FUNCTIONS: list[Any] = [functional.batch_norm, *_BY_TARGET, *(getattr(functional, name) for name in _OTHER_LOSSES)]
_SIGNATURES = {function: inspect.signature(function) for function in _FUNCTIONS}
_SINGLE_DRAWS = (torch.rand, torch.randn)


class AcrossRows(TorchFunctionMode):
    def __init__(self, seed: int, *, shares_one_element_draws: bool) -> None:
        super().__init__()
        self.used: set[Any] = set()  # the functions that the call has run
        self._seed, self._shares_one_element_draws = seed, shares_one_element_draws

    def fork(self) -> AcrossRows:
        """One that goes on from here, for a checkpoint to compute its part again."""
        return AcrossRows(self._seed, shares_one_element_draws=self._shares_one_element_draws)

    @only_inlined
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            self.used.add(function)
        if function in _SIGNATURES:
            return self._over_all_ranks(function, args, kwargs)
        if function is _SINGLE_DRAWS[0] or function is _SINGLE_DRAWS[1]:
            return self._draw(function, args, kwargs)
        return function(*args, **kwargs)

    @torch.compiler.disable
    def _over_all_ranks(self, function: Any, args: Any, kwargs: Any) -> Any:
        bound = _SIGNATURES[function].bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
        if given.get("training") or (given.get("reduction", "none") != "none" and not is_legacy):
            return self.compute(function, given)
        return function(*args, **kwargs)

    def compute(self, function: Any, given: dict[str, Any]) -> torch.Tensor:
        if function is functional.batch_norm:
            return _batch_norm(self.total, **given)
        return _loss(self.total, function, given)

    def total(self, own: torch.Tensor) -> torch.Tensor:
        return summing.all_reduce(own)

    @torch.compiler.disable
    def _draw(self, function: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """One number for the whole batch, as for dropping a layer, must be the same on all ranks."""
        drawn: torch.Tensor = function(*args, **kwargs)
        if drawn.numel() != 1 or (drawn.dim() and not self._shares_one_element_draws):
            return drawn
        self._seed += 1
        return drawn.copy_(function((), generator=torch.Generator().manual_seed(self._seed), device="cpu"))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _loss(total: Callable[[torch.Tensor], torch.Tensor], function: Any, given: dict[str, Any]) -> torch.Tensor:
    parts, reduction = function(**{**given, "reduction": "none"}), given["reduction"]
    count: Any = parts.numel()
    if function in _BY_TARGET and not given["target"].is_floating_point():
        target, weight = given["target"], given["weight"]
        counts = target != given["ignore_index"]
        count = counts.sum() if weight is None else (weight[target * counts] * counts).sum()
    elif reduction == "batchmean":
        count = len(given["input"])
    elif function is functional.ctc_loss and reduction == "mean":
        parts = parts / torch.as_tensor(given["target_lengths"], device=parts.device).clamp(min=1)
    own = _wide(parts).sum()
    count = count.to(own.dtype) if isinstance(count, torch.Tensor) else own.new_full((), count)
    summed, count = total(torch.stack([own, count]))
    return (summed if reduction == "sum" else summed / count.detach()).to(parts.dtype)  # type: ignore[no-any-return]


def _batch_norm(
    total: Callable[[torch.Tensor], torch.Tensor],
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
    **_: Any,
) -> torch.Tensor:
    with torch.no_grad():
        wide, count = _wide(input), input.numel() // input.shape[1]
        mean, variance = (each.double() for each in _moments(wide))
        sums = total(torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count)
        everyones, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / everyones - mean * mean).clamp(min=0)
        if running_mean is not None and running_var is not None:  # by `.data`, as an earlier pass may have saved them
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * everyones / (everyones - 1)).to(running_var.dtype), momentum)
        dtype = wide.dtype if weight is None else weight.dtype
    normalized: torch.Tensor = _Normalize.apply(input, weight, bias, mean.to(dtype), variance.to(dtype), everyones, eps)
    return normalized


def _moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance. On the CPU, torch's kernel for both is four times slower than two passes."""
    if not x.is_cpu or not x.numel():
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    dims = (0, *range(2, x.dim()))
    mean = x.mean(dims, keepdim=True)
    return mean.flatten(), (x - mean).square_().mean(dims)


class _Normalize(torch.autograd.Function):
    """BatchNorm with the statistics of all ranks, on torch's own kernels. SyncBatchNorm needs a GPU."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> torch.Tensor:
        x, weight, bias, mean, variance, count, ctx.eps = given
        ctx.save_for_backward(x, weight, mean, variance, count)
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, ctx.eps, torch.backends.cudnn.enabled)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        (gradient,), (x, weight, mean, variance, count) = gradients, ctx.saved_tensors
        shape, dims = (1, -1, *[1] * (x.dim() - 2)), (0, *range(2, x.dim()))
        mean, count, scale = _wide(mean), count.to(_wide(mean).dtype), _wide(variance + ctx.eps).rsqrt()
        if torch.is_grad_enabled():  # for a second derivative, in which the statistics depend on x too
            mean = summing.all_reduce(_wide(x).sum(dims)) / count
            centred = x - mean.view(shape)
            scale = (summing.all_reduce(centred.square().sum(dims)) / count + ctx.eps).rsqrt()
            of_weight, of_bias = (gradient * centred).sum(dims) * scale, _wide(gradient).sum(dims)
            slope, shift = summing.all_reduce(torch.stack([of_weight, of_bias])) / count
        else:
            ones = torch.ones_like(scale) if weight is None else weight
            _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, x, ones, None, None, mean, scale, True, ctx.eps, [False, True, True]
            )
            slope, shift = summing.all_reduce(_wide(torch.stack([of_weight, of_bias]))) / count
        factor = scale if weight is None else scale * weight
        by_x, constant = -factor * slope * scale, factor * (slope * scale * mean - shift)
        of_x = (x * by_x.view(shape)).add_(constant.view(shape)).addcmul_(gradient, factor.view(shape))
        wanted = zip((of_x.to(x.dtype), of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return (*(each if is_wanted else None for each, is_wanted in wanted), None, None, None, None)
