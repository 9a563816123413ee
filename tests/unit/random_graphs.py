"""Random data sets, random changes to them, and two tables in one process that keep two copies in step."""

import collections
import dataclasses
import datetime
import enum
import pathlib
import random

import numpy as np
import torch

from nbddp._sync.replica import Replica
from nbddp._transfer.table import delta, kinds
from nbddp._transfer.table.object_table import ObjectTable


@dataclasses.dataclass(eq=False)
class Sample:
    text: object
    label: object


class Other:
    pass


class Split(enum.Enum):
    TRAIN, TEST = 1, 2


Pair = collections.namedtuple("Pair", "x y")

VALUES = [0, 1, True, 1.0, -0.0, 2**70, "a", "é\udc80", b"b", None, 2j, (), (1, "a"), np.int64(3), np.float32(1)]
VALUES += [pathlib.PosixPath("a"), datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1), Split.TRAIN, Split.TEST]


def row_maker(rng):
    """Rows that are alike, as those of a data set are."""
    matrix, grid = torch.arange(400.0).view(40, 10).clone(), np.arange(400).reshape(40, 10).copy()
    leaves = [
        lambda n: n,
        lambda n: f"text {n}",
        lambda n: VALUES[n % len(VALUES)],
        lambda n: [n, n + 1],
        lambda n: {n},
        lambda n: torch.full((2, 3), n),
        lambda n: torch.arange(n % 4, dtype=torch.bfloat16),
        lambda n: torch.full((2, 3), float(n)).t(),
        lambda n: torch.full((5000,), float(n)),
        lambda n: matrix[n % 40],
        lambda n: np.full((2, 2), n, "f4"),
        lambda n: grid[n % 40, ::2],
    ]

    def maker(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(leaves)
        first, second = maker(depth - 1), maker(depth - 1)
        holder = rng.choice([lambda x, y: {"x": x, "y": y}, lambda x, y: [x, y], lambda x, y: (x, y), Sample, Pair])
        return lambda n: holder(first(n), second(n))

    return maker(rng.randint(1, 2))


def data_set(rng):
    make, count = row_maker(rng), rng.randint(5, 14)
    rows = [make(n) for n in range(count)]
    return rng.choice([list, list, list, tuple, lambda rows: dict(enumerate(rows)), lambda rows: Sample(rows, 0)])(rows)


def inside(obj):
    if isinstance(obj, dict):
        return list(obj.values())
    return list(vars(obj).values() if isinstance(obj, (Sample, Other)) else obj)


def pick(rng, variables):
    obj = rng.choice(list(variables.values()))
    while rng.random() < 0.75:
        parts = inside(obj) if isinstance(obj, (dict, list, tuple, Sample, Other)) else []
        parts = [each for each in parts if not is_value(each)]
        if not parts:
            break
        obj = rng.choice(parts)
    return obj


def is_value(obj):
    if type(obj) is tuple:
        return all(map(is_value, obj))
    return not isinstance(obj, (dict, list, set, Pair, Sample, Other, torch.Tensor, np.ndarray))


def change(rng, variables):
    """What it does depends only on `rng` and on the values, so it does the same to any copy."""
    obj, other, n = pick(rng, variables), pick(rng, variables), rng.randrange(100, 999)
    new = rng.choice([n, n, rng.choice(VALUES), [n], other, data_set(rng) if n % 5 == 0 else n])
    name = rng.choice("abcd")
    actions = [lambda: variables.update({name: other}), lambda: variables.update({name: data_set(rng)})][: 1 + n % 2]
    if type(obj) is list:
        actions += [lambda: obj.append(new), obj.reverse, lambda: variables.update({name: obj[n % 3 :]})]
        actions += [lambda: obj.__setitem__(n % len(obj), new), obj.pop, lambda: rng.shuffle(obj)] if obj else []
    elif type(obj) is dict:
        actions += [lambda: obj.update(x=new), lambda: obj.update({n: new})]
        actions += [obj.popitem, lambda: obj.update({f"key {n}": obj.popitem()[1]})] if obj else []
    elif type(obj) is set:
        actions += [lambda: obj.add(n), obj.clear]
    elif isinstance(obj, (Sample, Other)):
        actions += [lambda: setattr(obj, "label", new), lambda: setattr(obj, "more", new)]
        actions += [lambda: setattr(obj, "__class__", Other)]
    elif isinstance(obj, torch.Tensor):
        actions += [lambda: obj.data.add_(1), lambda: obj.data.add_(1), lambda: setattr(obj, "note", n)]
        actions += [lambda: setattr(obj, "data", torch.ones(3, dtype=obj.dtype)), lambda: obj.data.mul_(2)]
        actions += [lambda: variables.update({name: obj.detach()[1:]}), lambda: setattr(obj, "data", obj.data[None])]
        actions += [lambda: obj.requires_grad_(obj.is_floating_point())]
    elif isinstance(obj, np.ndarray):
        actions += [lambda: obj.fill(n), lambda: obj.fill(n), lambda: variables.update({name: obj[:1]})]
    rng.choice(actions)()


def describe(root, *, aliases=True):
    """The values, with each mutable object and each buffer numbered, so that aliases show."""
    seen, buffers = {}, {}

    def walk(obj):
        if is_value(obj):
            return repr(obj)
        if isinstance(obj, tuple):
            return type(obj).__name__, [walk(each) for each in obj]
        if id(obj) in seen and (aliases or not isinstance(obj, (torch.Tensor, np.ndarray))):
            return "same as", seen[id(obj)]
        seen[id(obj)] = len(seen)
        if isinstance(obj, torch.Tensor):
            buffer = (
                buffers.setdefault(obj.untyped_storage().data_ptr(), len(buffers)) if aliases and obj.numel() else None
            )
            values = obj.detach().flatten()[:12].tolist()
            return obj.dtype, obj.shape, obj.stride(), buffer, values, obj.requires_grad, vars(obj).copy()
        if isinstance(obj, np.ndarray):
            return obj.dtype, obj.strides, obj.tolist()
        if isinstance(obj, (dict, Sample, Other)):
            items = obj.items() if isinstance(obj, dict) else vars(obj).items()
            return type(obj).__name__, [(key, walk(value)) for key, value in items]
        return sorted(obj) if isinstance(obj, set) else [walk(each) for each in obj]

    return walk(root)


class Side:
    def __init__(self, *, in_kernel, uses_blocks):
        self.table = ObjectTable(in_kernel=in_kernel)
        self.table.uses_blocks = uses_blocks
        self.replica = Replica(self.table)
        self.variables = None

    def send_to(self, other):
        """As a cell does, with all variables in one dict. Gives the size of the delta."""
        table = self.table
        table.round += 1
        survey = table.survey([self.variables, *(entry.obj for entry in table.entries())])
        changes = self.replica.diff(survey, ())
        updates = changes.updates
        with delta.Outbox(table) as outbox:
            new = changes.new = outbox.new_entries([self.variables], updates)
            span = outbox.pack(self.variables, updates=updates, new=new)
            delivery = delta.unpack(other.table, outbox.segment, span, copy=other.table.in_kernel)
            assert len(delivery.updates) == len(updates)
            delivery.apply()
            other.replica.accept(delivery)
            size = outbox.segment.size
        self.replica.commit(changes)
        if other.variables is None:
            other.variables = delivery.value
            for side in (self, other):
                side.table.hold(side.table.entry_of(side.variables))
        for side in (self, other):
            side.table.collect()
        return size

    def blocks(self):
        return [entry for entry in self.table.entries() if entry.kind is kinds.BULK]


def pair(variables, *, uses_blocks=True):
    kernel, rank = (Side(in_kernel=each, uses_blocks=uses_blocks) for each in (True, False))
    kernel.variables = variables
    kernel.send_to(rank)
    return kernel, rank


def start(seed):
    rng = random.Random(seed)
    return {name: data_set(rng) for name in "ab"}
