"""An output of a split call that is joined only when the program reads it, as it may never read a model's logits."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._rank.auto import mirroring, nests
from nbddp._rank.auto.splitting.row_collectives import Cut, Join, joined_data

_Tensor = torch.Tensor
_NEED_NO_VALUES = frozenset(
    [
        *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "layout")),
        *(getattr(_Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested")),
        *(_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.__len__, _Tensor.is_floating_point, _Tensor.__hash__),
    ]
)

_serials = itertools.count()
_live: weakref.WeakValueDictionary[int, LazyRows] = weakref.WeakValueDictionary()


class LazyRows(torch.Tensor):
    """Every operation on it goes to the whole tensor. It is in autograd's graph too, for a custom Function's sake."""

    own: torch.Tensor
    cut: Cut
    whole: torch.Tensor | None

    def join(self) -> torch.Tensor:
        if self.whole is None:
            mirror = mirroring.current
            if mirror is None or (mirror.is_private and not mirror.is_in_backward):
                raise RuntimeError(
                    "With auto=True, this output of a model is still split over the ranks, and cannot be joined from "
                    "here. Call .clone() on it in the loop itself."
                )
            mirror.meet("the reading of a model's output", (self.cut, self.own.shape[self.cut.dim + 1 :]))
            with torch.inference_mode(self.own.is_inference()), torch.enable_grad():
                self.whole = Join.apply(self.own, self.cut)
        assert self.whole is not None
        return self.whole

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES and args[0].whole is None:
            with internals.find(torch, "_C.DisableTorchFunctionSubclass")():
                return function(*args, **(kwargs or {}))
        return _on_the_whole(function, args, kwargs, LazyRows.join)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_the_whole(function, args, kwargs, LazyRows._data)

    def _data(self) -> torch.Tensor:
        """Below autograd, where the whole must not be kept, since it would have no gradient."""
        return joined_data(self.own, self.cut) if self.whole is None else self.whole.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.join().__reduce_ex__(protocol)


def _on_the_whole(function: Any, args: Any, kwargs: Any, whole_of: Callable[[LazyRows], torch.Tensor]) -> Any:
    given = args, kwargs or {}
    wholes = {path: whole_of(leaf) for path, leaf in nests.leaves(given).items() if type(leaf) is LazyRows}
    args, kwargs = nests.replaced(given, wholes)
    return function(*args, **kwargs)


class _Defer(Join):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, cut: Cut) -> torch.Tensor:
        ctx.cut, shape = cut, list(own.shape)
        shape[cut.dim] = sum(cut.sizes)
        lazy: LazyRows = _make_wrapper(LazyRows, shape, dtype=own.dtype, device=own.device)
        lazy.own, lazy.cut, lazy.whole = own, cut, None
        return lazy


_make_wrapper = internals.find(torch.Tensor, "_make_wrapper_subclass")


def deferred(own: torch.Tensor, cut: Cut) -> Any:
    if _make_wrapper is None:
        return Join.apply(own, cut)
    lazy = _live[next(_serials)] = _Defer.apply(own, cut)
    return lazy


def joined(leaf: Any) -> Any:
    return leaf.join() if type(leaf) is LazyRows else leaf


def join_all(mirror: mirroring.Mirror, what: str) -> None:
    """A collective. One that is gone on any rank is garbage on the others."""
    held = dict(_live)
    for serial in sorted(set(held).intersection(*mirror.gather(what, list(held)))):
        held[serial].join()


def end_job() -> None:
    """Make plain tensors of those that are left. One that was never joined, as after an error, has no values."""
    global _serials
    left, _serials = list(_live.values()), itertools.count()
    _live.clear()
    for lazy in left:
        plain = torch.empty(lazy.shape, dtype=lazy.dtype, device="meta") if lazy.whole is None else lazy.whole.detach()
        with contextlib.suppress(RuntimeError), internals.find(torch, "_C.DisableTorchFunctionSubclass")():
            torch.utils.swap_tensors(lazy, plain)  # which refuses one that a graph has saved
