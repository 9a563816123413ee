"""Subclasses of builtin types arrive as they are, and change in place. Enums keep aliases. Noted ids get a line."""

# %%
import collections
import enum

import numpy as np
import torch

import nbddp


def launch(job):
    return nbddp.notebook_launch(job, nprocs=2, devices="cpu").rank_values


class Replay(collections.deque):
    def __init__(self, size):
        super().__init__(maxlen=size)
        self.total = 0

    def append(self, reward):
        self.total += reward
        super().append(reward / 2)


class Recent(collections.OrderedDict):
    def __init__(self, size):
        self.size = size

    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)
        if len(self) > self.size:
            self.popitem(last=False)

    def __getitem__(self, key):
        self.move_to_end(key)
        return super().__getitem__(key)


class Groups(collections.defaultdict):
    def __init__(self, title):
        super().__init__(list)
        self.title = title


class Path(list):
    __slots__ = ("start",)

    def append(self, step):
        super().append(step + self.start)


class Seen(set):
    def __init__(self, owner):
        self.owner = owner


class Percent(float):
    def __new__(cls, amount):
        return super().__new__(cls, amount / 100)


class Span(collections.namedtuple("Span", "start end")):
    __slots__ = ()

    def __new__(cls, start, length):
        return super().__new__(cls, start, start + length)


class Named:
    def __new__(cls, name):
        made = super().__new__(cls)
        made.name = name
        return made


assert launch(lambda named=Named("one"): named.name) == ["one"] * 2  # noqa: B008


class Measured(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


replay, recent, groups, path, share, span = Replay(2), Recent(2), Groups("all"), Path(), Percent(50), Span(3, 1)
seen, heights = Seen(groups), np.ones(2).view(Measured)
path.start, heights.unit = 10, "m"
originals = [replay, recent, groups, path, seen]


def advance(step):
    replay.append(step), groups["steps"].append(step), path.append(step), seen.add(step)
    recent[step] = step


def look():
    containers = list(replay), list(dict.items(recent)), dict(groups), list(path), set(seen)
    attributes = replay.total, replay.maxlen, groups.title, groups.default_factory, seen.owner is groups, heights.unit
    return *containers, attributes, float(share), tuple(span), heights.tolist()


advance(1)
assert launch(look) == [look()] * 2
assert launch(lambda: replay)[0] == replay
# %% %%ddp 2 --devices cpu
advance(2)
# %%
advance(3)
# %% %%ddp
advance(4)
there = look()
# %%
assert there == look() and there[:3] == ([1.5, 2], [(3, 6), (4, 8)], {"steps": [1, 2, 3, 4]})
assert there[3:] == ([11, 12, 13, 14], {1, 2, 3, 4}, (10, 2, "all", list, True, "m"), 0.5, (3, 4), [1, 1])
assert all(old is now for old, now in zip(originals, [replay, recent, groups, path, seen], strict=True))


# %%
class Split(enum.Enum):
    VALIDATION = 1
    DEV = 1


class Uses(enum.IntFlag):
    TEXT, IMAGE, BOTH = 1, 2, 3


class Counts(enum.Enum):
    def __init__(self, number):
        made.append(number)


made = []


class Size(Counts):
    SMALL = 1


class Token(enum.StrEnum):
    def __new__(cls, number, text):
        member = str.__new__(cls, text)
        member._value_ = number
        return member

    PAD = 0, "<pad>"


def members():
    return Split.DEV is Split.VALIDATION, Uses(3).name, Size.SMALL.value, list(made), "".join(Token(0)), Token.PAD.value


assert launch(members) == [(True, "BOTH", 1, [1], "<pad>", 0)] * 2
# %%
layer = torch.nn.Linear(1, 1)
undecayed, sizes = {id(layer.bias)}, [1, 2]
launch(lambda: [id(each) in undecayed for each in layer.parameters()] + sizes)
# %%
assert [note.split()[0] for note in NOTES if "id()" in note] == ["undecayed"]
rates = {id(layer.weight): 0.1}
# %% %%ddp
here = {id(layer.weight)}
rates.get(id(layer.weight))
# %%
assert [note.split()[0] for note in NOTES if "id()" in note] == ["rates"]
# %% %%ddp
assert id(layer.weight) in here
# %%
assert not [note for note in NOTES if "id()" in note]
