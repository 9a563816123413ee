"""The bytes under tensors and arrays. Views of one buffer share one `Memory`, and travel as views."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Protocol

import torch
import xxhash

from nbddp._devices import checksum, copies
from nbddp._devices.accelerator import CPU
from nbddp._transfer.memory import pages
from nbddp._transfer.memory.segment import MAPPED_FROM, Segment, Span, view_of

UNTOUCHED = "untouched"  # the digest of mapped memory that was never written
HOLLOW = "_nbddp_hollow"  # on a storage that has no pages: a weak reference to its `Hollow`


class Hollow(Protocol):
    """Has the bytes of a buffer that only stands for them, as for a parameter that is sharded over the ranks."""

    mark: Any  # their digest

    def whole(self) -> torch.Tensor: ...

    def chunks(self) -> Iterator[memoryview]: ...

    def take_written(self) -> None: ...


def hollow_of(owner: Any) -> Hollow | None:
    reference = getattr(owner, HOLLOW, None)
    return None if reference is None else reference()


_Address = tuple[torch.device, int, int]


def _address_of(owner: Any) -> _Address:
    if isinstance(owner, torch.UntypedStorage):
        return owner.device, owner.data_ptr(), owner.nbytes()
    return CPU, owner.ctypes.data, owner.nbytes


class Memory:
    """One buffer, owned by a torch storage or by a contiguous NumPy array."""

    __slots__ = ("__weakref__", "device", "hollow", "moved_on_ranks", "nbytes", "often_rewritten", "owner", "pointer")

    _by_address: ClassVar[weakref.WeakValueDictionary[_Address, Memory]] = weakref.WeakValueDictionary()

    owner: Any
    device: torch.device
    pointer: int
    nbytes: int
    hollow: Hollow | None

    def __init__(self) -> None:
        # DDP writes rank 0's weights over each rank's, mostly with the same bytes. Only a hash can tell.
        self.often_rewritten = False
        self.moved_on_ranks = False  # to a device

    @classmethod
    def of(cls, owner: Any) -> Memory:
        # By address, so that an array and the tensor that torch.from_numpy made of it are one buffer.
        memory = cls._by_address.get(_address_of(owner))
        if memory is None or not memory.valid:
            memory = cls()
            memory.move_into(owner)
        return memory

    @property
    def valid(self) -> bool:
        """False once the owner was resized, which frees these bytes."""
        return _address_of(self.owner) == (self.device, self.pointer, self.nbytes)

    @property
    def belongs_on_gpu(self) -> bool:
        return self.device != CPU or getattr(self.owner, "_nbddp_from_gpu", False)

    def note_from_gpu(self, goes_back: bool = True) -> None:
        """The notebook keeps it on the CPU, but it goes back to a GPU. `Module.to` would not move a cached mask."""
        self.owner._nbddp_from_gpu = goes_back

    def move_into(self, owner: Any) -> None:
        """Stand for another buffer from now on."""
        if hasattr(self, "owner"):
            old = (self.device, self.pointer, self.nbytes)
            if self._by_address.get(old) is self:
                del self._by_address[old]
        self.owner, self.hollow = owner, hollow_of(owner)
        self.device, self.pointer, self.nbytes = address = _address_of(owner)
        self._by_address[address] = self

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.move_into(copies.moved(self.storage(), device))

    def storage(self) -> torch.UntypedStorage:
        if isinstance(self.owner, torch.UntypedStorage):
            return self.owner
        return torch.from_numpy(self.owner.ravel("K").view("u1")).untyped_storage()

    def array(self) -> Any:
        """The bytes as a flat NumPy array."""
        if isinstance(self.owner, torch.UntypedStorage):
            return copies.as_bytes(self.owner).numpy()
        return self.owner.ravel("K").view("u1")

    def chunks(self) -> Iterator[memoryview]:
        """The bytes, on the CPU. Each chunk is valid until the next is drawn."""
        if self.hollow is not None:
            yield from self.hollow.chunks()
        elif self.device == CPU:
            yield view_of(self.pointer, self.nbytes)
        else:
            yield from map(_view_of, copies.read(self.owner))

    def digest(self, *, has_just_arrived: bool = False) -> int | str:
        if self.is_untouched():
            return UNTOUCHED
        digest = self.hash()
        if has_just_arrived and self.device == CPU:  # a rank that shards a model never needs most of it
            pages.let_go(self.pointer, self.nbytes)
        return digest

    def is_untouched(self) -> bool:
        may_be_mapped = self.device == CPU and self.nbytes >= MAPPED_FROM and not self.often_rewritten
        return may_be_mapped and pages.untouched(self.pointer, self.nbytes)

    def hash(self) -> int:
        """Comparable with another only if both are on the CPU, or both on a device."""
        if self.hollow is not None:
            return self.hollow.mark  # type: ignore[no-any-return]
        if self.device == CPU:
            return xxhash.xxh3_128_intdigest(view_of(self.pointer, self.nbytes))
        return checksum.of(copies.as_bytes(self.owner))

    def is_copy_of(self, other: Memory) -> bool:
        if (self.device == CPU) == (other.device == CPU):
            return self.hash() == other.hash()
        on_device, on_cpu = (other, self) if self.device == CPU else (self, other)
        return checksum.is_copy(on_device.storage(), on_cpu.storage())

    def check_writable(self, nbytes: int) -> None:
        if not self.valid or nbytes != self.nbytes:
            raise ValueError("a tensor's storage was resized in the meantime")
        if not isinstance(self.owner, torch.UntypedStorage) and not self.owner.flags.writeable:
            raise ValueError("its memory is read-only here")

    def overwrite(self, segment: Segment, offset: int) -> None:
        if self.device == CPU:
            segment.copy_into(offset, view_of(self.pointer, self.nbytes))
            return None if self.hollow is None else self.hollow.take_written()
        copies.write(self.owner, lambda chunk, at: segment.read_into(offset + at, _view_of(chunk)))


def nested(buffers: Iterable[Memory], others: Callable[[], Iterable[Memory]]) -> dict[Memory, tuple[Memory, int]]:
    """Those that lie within one of the others, as `torch.from_numpy(array[10:])` does, with that and their offset."""
    storages = (each for each in buffers if each.device == CPU and isinstance(each.owner, torch.UntypedStorage))
    if not (borrowed := [each for each in storages if not each.owner.resizable()]):
        return {}
    outermost: list[Memory] = []
    on_cpu = (each for each in others() if each.device == CPU and each.valid)
    for each in sorted(on_cpu, key=lambda each: (each.pointer, -each.nbytes)):
        if not outermost or each.pointer + each.nbytes > outermost[-1].pointer + outermost[-1].nbytes:
            outermost.append(each)
    found = {}
    for each in borrowed:
        if at := bisect.bisect_right(outermost, each.pointer, key=lambda outer: outer.pointer):
            outer = outermost[at - 1]
            if outer is not each and each.pointer + each.nbytes <= outer.pointer + outer.nbytes:
                found[each] = outer, each.pointer - outer.pointer
    return found


def _view_of(chunk: torch.Tensor) -> memoryview:
    return view_of(chunk.data_ptr(), len(chunk))


def copied(segment: Segment, span: Span, device: torch.device) -> Memory:
    """A new buffer with these bytes of a segment."""
    memory = Memory.of(torch.empty(span[1], dtype=torch.uint8, device=device).untyped_storage())
    if device == CPU:
        pages.will_fill(memory.pointer, memory.nbytes)
    memory.overwrite(segment, span[0])
    return memory


def mapped(mapping: memoryview, span: Span) -> Memory:
    """A buffer that lives in a segment's mapping. Like any storage over a buffer, it cannot grow."""
    offset, length = span
    return Memory.of(torch.frombuffer(mapping[offset : offset + length], dtype=torch.uint8).untyped_storage())
