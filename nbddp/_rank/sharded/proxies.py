"""For each sharded tensor, the plain one that stands for it where the notebook is concerned.

The object table knows no DTensor. It sees a proxy: the very parameter or optimizer state that arrived, emptied. That
is either *hollow*, with memory that has no pages and whose bytes the ranks gather when they are wanted, or *remote*, on
the meta device as in the notebook, with values that never go there unasked.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

from nbddp._compat import dtensors
from nbddp._devices import checksum, copies
from nbddp._rank import context
from nbddp._storage import stored_tensors
from nbddp._storage.stored_tensors import ON_DISK, StoredTensor
from nbddp._transfer.memory import pages, tensors
from nbddp._transfer.memory.buffers import CPU, HOLLOW, Memory
from nbddp._transfer.memory.segment import view_of
from nbddp._transfer.pickling import wrappers

Key = tuple[Any, ...]  # the same on all ranks that have a part of the tensor

table: Any = None  # this rank's ObjectTable

_by_key: weakref.WeakValueDictionary[Key, Shard] = weakref.WeakValueDictionary()
_by_original: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
_by_storage: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
_counts: Counter[Any] = Counter()
_thread = threading.local()  # has `gather` while the other ranks are ready to help this one


class _Snapshot(NamedTuple):
    """The memory in which the table last saw a tensor, and its digest then."""

    memory: Memory
    view: tensors.View
    mark: Any


class Shard:
    """One DTensor and its proxy. It belongs to the module or the optimizer that has the tensor."""

    def __init__(self, key: Key, tensor: Any, original: torch.Tensor | None, *, is_remote: bool) -> None:
        self.key, self.tensor, self.is_remote = key, tensor, is_remote
        self.proxy: torch.Tensor | None = None
        self.mark: Any = None  # a digest of the whole, which is the same on all ranks
        self.checksum: int | None = None  # of this rank's part, as it was when that was made
        self.stored: StoredTensor | None = None  # has the values of that moment
        self._original = (lambda: None) if original is None else TensorWeakRef(original)
        self._storage: torch.UntypedStorage | None = None
        self._pages: mmap.mmap | None = None
        self._class: type | None = None  # the proxy's own, while it forwards
        _by_key[key] = self
        if original is not None:
            _by_original[id(original)] = self

    @property
    def original(self) -> torch.Tensor | None:
        return self.proxy if self.proxy is not None else self._original()

    def own_checksum(self) -> int:
        part = dtensors.local(self.tensor)
        return 0 if part.is_meta else checksum.of(copies.flat_bytes(part.contiguous()))

    def note_unchanged(self, mark: Any) -> None:
        self.mark, self.checksum = mark, self.own_checksum()

    def is_intact(self) -> bool:
        """Whether the proxy still has no values of its own. The notebook may have given it some."""
        with tensors.plain_torch():
            return self.proxy is not None and (self.is_remote or self.proxy.untyped_storage() is self._storage)

    def empty_out(self) -> torch.Tensor:
        """Give the proxy, in the sharded tensor's present shape and dtype."""
        self.stop_forwarding()
        like, old = self.tensor, self.original
        if old is None or old.is_meta != self.is_remote:
            old = torch.empty(0, device="meta" if self.is_remote else CPU)
            old = nn.Parameter(old) if isinstance(like, nn.Parameter) else old
            self.mark = self.checksum = self.proxy = None
        with tensors.plain_torch(), torch.inference_mode(False):
            old.grad = None
            vars(old).pop("_fsdp_orig_uid", None)  # a count of this process's, which would clash in the next
            if not self.is_intact() or (old.shape, old.dtype) != (like.shape, like.dtype):
                old.requires_grad_(False).data = self._without_values(old)
            self.proxy, self._storage = old.requires_grad_(like.requires_grad), old.untyped_storage()
        _by_original[id(old)] = _by_storage[id(self._storage)] = self
        self.show_stored()
        return old

    def _without_values(self, old: torch.Tensor) -> torch.Tensor:
        shape, dtype = self.tensor.shape, self.tensor.dtype
        if self.is_remote and (old.shape, old.dtype) == (shape, dtype):
            return old.data
        if self.is_remote or not shape.numel():
            return torch.empty(shape, dtype=dtype, device=old.device if self.is_remote else CPU)
        self._pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        hollow = torch.frombuffer(self._pages, dtype=dtype).view(shape)
        setattr(hollow.untyped_storage(), HOLLOW, weakref.ref(self))
        # The notebook's own memory is written in place only if it keeps its entry in the table.
        if (seen := _snapshot(old)) is not None and seen.view == tensors.take_apart(hollow)[1]:
            self.mark = seen.mark if self.mark is None else self.mark  # until a census finds the shards sound
            pages.let_go(seen.memory.pointer, seen.memory.nbytes)
            seen.memory.move_into(hollow.untyped_storage())
        return hollow

    def show_stored(self) -> None:
        if self.proxy is not None:
            vars(self.proxy).pop(ON_DISK, None)
            if self.is_remote and self.stored is not None:
                vars(self.proxy)[ON_DISK] = self.stored

    def forward(self) -> None:
        """While the job runs, whatever still holds the proxy gets the sharded tensor's values."""
        if self.proxy is not None and self._class is None and self.is_intact():
            self._class = type(self.proxy)
            self.proxy.__class__ = _ForwardingParameter if issubclass(self._class, nn.Parameter) else _Forwarding

    def stop_forwarding(self) -> None:
        if self.proxy is not None and self._class is not None:
            self.proxy.__class__, self._class = self._class, None

    def dissolve(self) -> torch.Tensor:
        """A collective. Give a plain tensor with all the values, which is the proxy unless that is remote."""
        plain = self.proxy
        assert plain is not None
        if self.is_intact():
            whole = copies.to_cpu(dtensors.whole(self.tensor))
            if self.is_remote:
                plain = nn.Parameter(whole, plain.requires_grad) if isinstance(plain, nn.Parameter) else whole
            else:
                plain.detach().copy_(whole)
                if (memory := tensors.take_apart(plain)[0]) is not None:
                    memory.hollow = None
                vars(self._storage).pop(HOLLOW, None)
        del _by_key[self.key]
        _by_original.pop(id(self.proxy), None)
        _by_storage.pop(id(self._storage), None)
        return plain

    # What a hollow `Memory` asks for.

    def whole(self) -> torch.Tensor:
        if (gather := getattr(_thread, "gather", None)) is None:
            raise RuntimeError("it is sharded over the ranks")
        return gather(self)  # type: ignore[no-any-return]

    def chunks(self) -> Iterator[memoryview]:
        whole = self.whole()
        yield view_of(whole.data_ptr(), whole.nbytes)

    def take_written(self) -> None:
        """The notebook has sent new values."""
        assert self.proxy is not None and self._pages is not None
        dtensors.copy_part(self.tensor, self.proxy)
        self._pages.madvise(mmap.MADV_DONTNEED)
        self.stored = None
        self.note_unchanged(self.mark)


class _Forwarding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = stored_tensors.mapped((tuple(args), kwargs or {}), lambda item, _: _forwarded(item))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_forwarded(self), name)


def _forwarded(item: Any) -> Any:
    if not isinstance(item, _Forwarding):
        return item
    if (shard := of(item)) is None:
        raise RuntimeError("This tensor was part of a model that was sharded, and which is gone.")
    return shard.tensor


class _ForwardingParameter(_Forwarding, nn.Parameter):
    pass


@contextlib.contextmanager
def gathering(gather: Callable[[Shard], torch.Tensor]) -> Iterator[None]:
    _thread.gather = gather
    try:
        yield
    finally:
        _thread.gather = None


def live() -> list[Shard]:
    return list(_by_key.values())


def with_key(key: Key) -> Shard | None:
    return _by_key.get(key)


def of(tensor: Any) -> Shard | None:
    """The shard that has taken this very tensor's place."""
    shard = _by_original.get(id(tensor))
    return shard if shard is not None and shard.original is tensor else None


def behind(value: Any) -> Shard | None:
    """The shard of a proxy or of its like in a state dict."""
    if not _by_storage or not isinstance(value, torch.Tensor) or not tensors.is_dense(value):
        return None
    with tensors.plain_torch():
        shard = _by_storage.get(id(value.untyped_storage()))
        return shard if shard is not None and shard.tensor.shape == value.shape and value.is_contiguous() else None


def as_stored(state: Any, *, remote_only: bool = False) -> Any:
    """A state in which each proxy whose values are on disk is replaced by its StoredTensor."""

    def stored(item: Any, _: Any) -> Any:
        shard = behind(item)
        if shard is not None and shard.stored is not None and (shard.is_remote or not remote_only):
            return shard.stored
        return item

    return stored_tensors.mapped(state, stored) if _by_storage else state


def on(module: nn.Module) -> dict[str, Shard]:
    """By the name of the module's own parameter."""
    return getattr(vars(module).get(wrappers.LOCAL), "shards", {})


def new_key(*what: Any) -> Key:
    """Counted anew in each job, since an error leaves the ranks at different counts."""
    assert context.current is not None
    _counts[key := (context.current.job, *what)] += 1
    return *key, _counts[key]


def adopt(tensor: Any, original: torch.Tensor, places: list[tuple[nn.Module, str]], *, is_a_copy: bool) -> Shard:
    """Note that a sharded parameter has replaced another in these places, with its values if `is_a_copy`."""
    if (earlier := on(places[0][0]).get(places[0][1])) is not None and (
        earlier.tensor is original or of(original) is earlier
    ):
        shard = earlier  # the model is sharded anew
        shard.tensor = tensor
    else:
        sent = _as_sent(*places[0]) if original.is_meta or dtensors.is_sharded(original) else None
        plain = sent if sent is not None else original if tensors.is_dense(original) else None
        is_remote = original.is_meta and sent is None
        shard = Shard(new_key(dtensors.holders(tensor)), tensor, plain, is_remote=is_remote)
        if is_a_copy and plain is original:
            note_origin(shard, original)
    for module, name in places:
        wrappers.local_of(module).shards[name] = shard
    return shard


def note_origin(shard: Shard, original: torch.Tensor) -> None:
    """The shard has the original's values. Those that the notebook has too are sent back only if they change."""
    if original.is_meta:
        if (stored := vars(original).get(ON_DISK)) is not None and not shard.tensor.is_meta:
            shard.stored = stored
            shard.note_unchanged(0)
    elif not original.requires_grad and isinstance(original, nn.Parameter):
        seen, now = _snapshot(original), tensors.take_apart(original)[0]
        if seen is None:
            shard.note_unchanged(None)  # a rank that sends nothing back has no snapshots
        elif now is not None and (seen.memory is now or now.is_copy_of(seen.memory)) and _is_as_seen(seen):
            shard.note_unchanged(seen.mark)


def _is_as_seen(seen: _Snapshot) -> bool:
    memory = seen.memory
    return seen.mark is not None and (pages.untouched(memory.pointer, memory.nbytes) or memory.digest() == seen.mark)


def free_the_device(original: torch.Tensor) -> None:
    """`fully_shard` moves a whole parameter to the device before it drops it, but the table would still hold it."""
    if not original.is_cpu and (seen := _snapshot(original)) is not None and seen.memory.device == CPU:
        original.grad = None
        original.data = tensors.view_onto(seen.memory, seen.view)


def _snapshot(tensor: torch.Tensor) -> _Snapshot | None:
    """None unless the tensor was all of that memory, and still has that shape."""
    entry = None if table is None else table.entry_of(tensor)
    if entry is None or entry.look is None or not entry.look.mark or not tensors.is_dense(tensor):
        return None
    memory, view = table.entry_of(entry.look.parts[0]), entry.look.mark[0]
    if memory is None or memory.look is None or memory.obj.hollow is not None or not memory.obj.valid:
        return None
    is_whole = view == tensors.take_apart(tensor)[1] and memory.obj.nbytes == tensor.nbytes
    return _Snapshot(memory.obj, view, memory.look.mark) if is_whole else None


def _as_sent(module: nn.Module, name: str) -> torch.Tensor | None:
    """The notebook's parameter in this place, if it has values. The job may have replaced it before sharding."""
    entry = None if table is None else table.entry_of(module._parameters)
    parts = () if entry is None or entry.look is None else entry.look.parts
    sent = next((value for key, value in zip(parts[::2], parts[1::2], strict=False) if key == name), None)
    is_plain = isinstance(sent, nn.Parameter) and not isinstance(sent, _Forwarding) and tensors.is_dense(sent)
    return sent if is_plain and not sent.is_meta else None  # type: ignore[union-attr]


def values_of(tensor: Any) -> Any:
    """Where a tensor's values are: in itself, in the shard that it stands for, or on disk. None if there are none."""
    if (shard := of(tensor)) is not None and shard.is_intact():
        return shard.tensor
    return vars(tensor).get(ON_DISK) if tensor.is_meta else tensor


def fill(target: torch.Tensor, values: Any) -> None:
    """From what `values_of` gave. A collective only between two layouts."""
    if stored_tensors.is_unread(values):
        values.copy_into(target)
    elif dtensors.have_one_layout(target, values):
        dtensors.local(target).copy_(dtensors.local(values))
    else:
        dtensors.copy_part(target, dtensors.whole(values))
