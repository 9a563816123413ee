"""Follows a trial call's operators: what mixes rows, draws random numbers, writes to old tensors or outlives it."""

from __future__ import annotations

import contextlib
import gc
import linecache
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from nbddp._compat import internals, library_files
from nbddp._rank.auto import nests

# These take some rows and combine none. Comparing the results shows whether they take the right ones.
_PICKS = frozenset(["index", "index_select", "nonzero", "masked_select", "gather", "embedding"])
_INDEXED_ALONG_DIM = ("index_select", "index_add", "index_copy", "index_fill", "gather", "scatter")
_DRAWN = 0.99  # in place of a random number: no dropout drops it


class Refusal(BaseException):
    """Why a call cannot be split. It is no `Exception`, which the model might catch."""


class Probe(TorchDispatchMode):
    """With `rows`, a number that divides no other dimension, it also refuses operators that combine the rows."""

    def __init__(self, inputs: list[torch.Tensor], rows: int | None) -> None:
        super().__init__()
        self.is_exempt = False  # what runs now is computed over all ranks
        self.draws_on: set[str] = set()  # the types of device
        self.has_one_element_draws = False
        self.takes_chunks = False  # of rows, up to a size that the trial's few do not reach
        self.outer_leaves: dict[int, torch.Tensor] = {}  # from before the call, and in need of a gradient
        self._rows = rows
        self._inputs = {_storage_of(each) for each in inputs}
        self._made: set[StorageWeakRef | None] = set()
        self._of_rows: set[StorageWeakRef | None] = set(self._inputs)
        self._counts: set[StorageWeakRef | None] = set()  # whole numbers and truth values over all rows
        self._statistics: set[StorageWeakRef | None] = set()  # BatchNorm's, which follow from the sums
        self._written: dict[StorageWeakRef | None, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = dict(kwargs or {}), internals.find(operator, "_schema")
        if schema is None:
            raise Refusal(f"it uses {operator}, which nbddp cannot follow")
        name = schema.name.partition("::")[2]
        given = {**dict(zip((each.name for each in schema.arguments), args, strict=False)), **kwargs}
        tensors = _tensors_in(given)
        self._note_uses(name, schema, given, tensors)
        _check_indices(name, given)
        self.takes_chunks |= self._is_one_chunk(name, given)
        if self._picks_among_equals(name, given):
            raise Refusal(f"it takes one of its rows for all{_place()}")
        if given.get("scale_grad_by_freq"):
            raise Refusal("it scales gradients by counts over all rows")
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        rate = next((each for each in ("dropout_p", "dropout") if each in given), "p" if "dropout" in name else None)
        is_fused = any(each.name in ("dropout_p", "dropout") for each in schema.arguments) or "dropout" in name
        if is_random and rate is not None and given[rate]:
            self.draws_on.add(tensors[0].device.type)
            given[rate] = 0.0
        result = operator(*list(given.values())[: len(args)], **{key: given[key] for key in kwargs})
        results = _tensors_in(result)
        if is_random and not is_fused:
            self._make_constant(name, given, results[0])
        self._follow(name, operator.is_view, tensors, results)
        return result

    def _note_uses(self, name: str, schema: Any, given: dict[str, Any], tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = _storage_of(tensor)
            if tensor.requires_grad and storage not in self._made and storage not in self._inputs:
                base = internals.find(tensor, "_base")
                base = tensor if base is None else base
                if not base.is_leaf:
                    raise Refusal("it uses a result of earlier computation that is not among its arguments")
                self.outer_leaves[id(base)] = base
        for argument in schema.arguments:
            # BatchNorm's kernels do not declare that they write their statistics.
            is_written = argument.is_write or ("batch_norm" in name and argument.name.startswith("running_"))
            for tensor in _tensors_in(given.get(argument.name)) if is_written else []:
                self._protect(tensor)

    def _is_one_chunk(self, name: str, given: dict[str, Any]) -> bool:
        """Whether an operator that cuts along the rows leaves them in one piece."""
        if name not in ("split", "split_with_sizes", "slice") or not (size := self._rows_along_dim(given)):
            return False
        if name == "slice":  # with no end it is only a `:`
            return not given.get("start") and size <= (given.get("end") or 0) < 2**62
        return bool(max(given.get("split_sizes") or [given["split_size"]]) >= size)

    def _picks_among_equals(self, name: str, given: dict[str, Any]) -> bool:
        """Then the results cannot show whether it takes the right row, and in a later batch the rows may differ."""
        is_a_pick = name == "select" or (name == "slice" and not given.get("start") and given.get("end") == 1)
        if not is_a_pick or not self._rows_along_dim(given):
            return False
        return bool((given["self"] == given["self"].narrow(given.get("dim", 0), 0, 1)).all())

    def _rows_along_dim(self, given: dict[str, Any]) -> int:
        """The size of the dimension that an operator works along, if it has the rows. Otherwise 0."""
        whole = given["self"]
        if self._rows is None or self.is_exempt or not self.is_of_rows(whole):
            return 0
        size: int = whole.shape[given.get("dim", 0)]
        return 0 if size % self._rows else size

    def _protect(self, tensor: torch.Tensor) -> None:
        storage = _storage_of(tensor)
        if storage in self._inputs:
            raise Refusal("it changes an argument in place")
        if storage not in self._made and storage not in self._written:
            everything = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._written[storage] = everything, everything.clone()
            if self.is_exempt:
                self._statistics.add(storage)

    def _make_constant(self, name: str, given: dict[str, Any], drawn: torch.Tensor) -> None:
        if given.get("generator") is not None:
            raise Refusal("it draws from a generator of its own")
        self.draws_on.add(drawn.device.type)
        if self._rows is not None and not self._has_rows(drawn) and drawn.numel():
            if name not in ("rand", "randn") or drawn.numel() > 1:
                raise Refusal("it draws random numbers that all rows share")
            self.has_one_element_draws |= bool(drawn.dim())
        if name == "randperm":
            drawn.copy_(torch.arange(len(drawn) - 1, -1, -1, device=drawn.device))
        elif name.startswith("bernoulli"):
            drawn.fill_(1)
        else:
            drawn.fill_(_DRAWN if drawn.is_floating_point() and "int" not in name else given.get("low", 0))

    def _follow(self, name: str, is_view: bool, tensors: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        used, made = set(map(_storage_of, tensors)), set(map(_storage_of, results))
        self._made |= made - used if name != "lift_fresh" else made
        if name.startswith("new_") or name.endswith("_like"):  # which read no values
            return
        if not used.isdisjoint(self._of_rows):
            self._of_rows |= made
        if self._rows is None or self.is_exempt or is_view:
            return
        has_rows = any(_storage_of(each) in self._of_rows and self._has_rows(each) for each in tensors)
        combines = has_rows and name not in _PICKS and not any(map(self._has_rows, results))
        is_over_all_rows = combines or not used.isdisjoint(self._counts)
        reads_a_row = not results and not used.isdisjoint(self._of_rows)
        if not is_over_all_rows and not reads_a_row:
            return
        if not results:  # it gives Python a value
            is_a_truth = name in ("equal", "is_nonzero", "allclose") or tensors[0].dtype is torch.bool
            if name.startswith("_assert") or (is_a_truth and _is_only_a_check()):
                return
        elif not any(each.is_floating_point() or each.is_complex() or self._has_rows(each) for each in results):
            self._counts |= made
            return
        if not is_over_all_rows:
            self.refuse_reading()
        operation = f"{name.strip('_')} " if combines else "a count or a condition "
        raise Refusal(f"it computes {operation}over all rows{_place()}")

    def is_of_rows(self, tensor: torch.Tensor) -> bool:
        return _storage_of(tensor) in self._of_rows

    def refuse_reading(self) -> NoReturn:
        """What Python does with the values, as to find the longest row, cannot be followed."""
        raise Refusal(f"it reads values of its rows into Python{_place()}")

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        assert self._rows is not None
        return any(size and not size % self._rows for size in tensor.shape)

    def has_by_products(self) -> bool:
        """Whether something that came from the rows is still held, once the outputs have been dropped."""
        own = [each for each in self._of_rows & self._made if each is not None]
        if all(each.expired() for each in own):
            return False
        gc.collect()
        return not all(each.expired() for each in own)

    def undo(self) -> list[torch.Tensor | None]:
        """Give the old tensors their values again. Returns those that they had been given.

        It gives None for running statistics. A mean of centred values is only rounding, which no tolerance fits.
        """
        written, self._written = self._written, {}
        after = [None if key in self._statistics else everything.clone() for key, (everything, _) in written.items()]
        for everything, before in written.values():
            everything.copy_(before)
        return after

    @contextlib.contextmanager
    def exempt(self) -> Iterator[None]:
        self.is_exempt = True
        try:
            yield
        finally:
            self.is_exempt = False


def _tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in nests.leaves(nest).values() if isinstance(leaf, torch.Tensor)]


def _storage_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """By which views of a tensor are known as that tensor."""
    if tensor.is_nested:
        raise Refusal("it uses nested tensors")
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout is torch.strided else None


def _check_indices(name: str, given: dict[str, Any]) -> None:
    """With fewer rows an index may be out of range, which on a GPU would leave the process unusable."""
    if name == "embedding":
        pairs = [(given["indices"], len(given["weight"]))]
    elif "embedding_bag" in name:
        pairs = [(given["indices"], len(given["weight"])), (given["offsets"], len(given["indices"]) + 1)]
    elif name.startswith(_INDEXED_ALONG_DIM) and given["self"].dim():
        pairs = [(given["index"], given["self"].shape[given["dim"]])]
    elif name.strip("_") in ("index", "index_put", "index_put_impl"):
        pairs, dim = [], 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            pairs += [] if index is None or is_mask else [(index, given["self"].shape[dim])]
            dim += index.dim() if is_mask else 1
    elif name.startswith("nll_loss") and given["self"].dim() > 1:
        pairs = [(given["target"] * (given["target"] != given["ignore_index"]), given["self"].shape[1])]
    else:
        return
    if any(index.numel() and not -size <= index.min() <= index.max() < size for index, size in pairs):
        raise Refusal("it looks rows up by their numbers")


def _calling_line(outside: tuple[str, ...] = ("torch.", "nbddp.")) -> tuple[str, int]:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(outside):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_only_a_check() -> bool:
    """Libraries ask such things as whether any row is padded, to choose a faster way to the same result."""
    file, line = _calling_line(("nbddp.", "torch._", "torch.utils.", "torch.overrides", "torch.nn.modules.module"))
    return library_files.is_library(file) or linecache.getline(file, line).lstrip().startswith("assert")


def _place() -> str:
    text = linecache.getline(*_calling_line()).strip()
    return f", in `{text}`" if text else ""
