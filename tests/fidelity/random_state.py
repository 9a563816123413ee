"""Random object graphs and changes to modules. A launch must see what a forked copy of the kernel sees."""

import os
import pathlib
import pickle
import random

PROJECT = """
import dataclasses, types, torch

@dataclasses.dataclass
class Optim:
    lr: float = 0.1

CFG = types.SimpleNamespace(optim=Optim(), tags=[])
REGISTRY, WORDS, SCALE, TABLE, NOTHING = {}, [], 1, torch.zeros(2), object()

def helper(x, seen=[]):
    return x * SCALE + len(seen)

class Block:
    width = 1
    def forward(self, x):
        return helper(x) + self.width
"""

START = """
import collections, dataclasses, enum, functools, inspect, json, textwrap, types
import numpy as np, torch, torch.nn.functional as F
from torch import nn
import {name} as project
from {name} import CFG, Block, REGISTRY

class Color(enum.Enum):
    RED = 1, "warm"
    BLUE = 2, "cold"
    def __init__(self, number, mood):
        self.mood = mood

class Base:
    level = [0]
class Child(Base):
    level = Base.level
class Attrs(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self
class Forwards:
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        return getattr(self.inner, name)
class Slotted:
    __slots__ = ("left", "right")
    def __init__(self, left):
        self.left = left
@dataclasses.dataclass
class Pair:
    left: object
    right: object
    def first(self):
        return self.left
Point = collections.namedtuple("Point", "x y")
def closing_over(value):
    return lambda: value

silu, tanh_forward, dedent = F.silu, nn.Tanh.forward, textwrap.dedent
a, b, c, d = [], {{}}, Pair(1, 2), nn.Linear(2, 2)

def describe(item, seen):
    if isinstance(item, (int, float, str, type(None), type)):
        return repr(item)
    for at, each in enumerate((project.NOTHING, inspect.Parameter.empty, dataclasses.MISSING, CFG, project.REGISTRY)):
        if item is each:
            return "the module's", at
    if isinstance(item, Color):
        return item.name, item.mood, item is Color[item.name]
    if id(item) in seen:
        return "same as", seen[id(item)][0]
    seen[id(item)] = len(seen), item
    cls = type(item)
    if isinstance(item, (torch.Tensor, np.ndarray)):
        return cls.__name__, str(item.dtype), item.tolist()
    if isinstance(item, nn.Module):
        return item.training, item(torch.ones(2)).tolist()
    if isinstance(item, dict):
        return cls.__name__, cls is Attrs and vars(item) is item, [(key, describe(item[key], seen)) for key in item]
    if isinstance(item, (list, tuple, collections.deque)):
        return cls.__name__, [describe(each, seen) for each in item]
    if cls is object:
        return "an object"
    if cls is Slotted:
        return hasattr(item, "right"), describe(item.left, seen)
    if cls in (types.FunctionType, types.MethodType, functools.partial):
        return describe(item(), seen)
    return cls.__name__, describe(vars(item), seen)

def observe():
    x, seen = torch.ones(1), {{}}
    own = project.CFG is CFG, CFG.optim.lr, CFG.tags, project.WORDS[-2:], project.TABLE.tolist(), Block().forward(3)
    added = getattr(project, "EXTRA", None), dict(project.REGISTRY), Base.level, Child.level, "level" in vars(Child)
    installed = F.silu(x).item(), nn.Tanh()(x).item(), textwrap.dedent(" a"), np.geterr(), repr(np.ones(1) / 3)
    return describe([a, b, c, d, added], seen), own, installed
"""

END = """
F.silu, nn.Tanh.forward, textwrap.dedent = silu, tanh_forward, dedent
np.seterr(divide="warn"), np.set_printoptions(precision=8)
"""

VALUES = [
    *("[{y}, {n}]", "{{'k': {y}, 'n': {z}}}", "({y}, {z})", "Point({y}, {n})", "Pair({y}, {z})", "Slotted({y})"),
    *("Attrs(k={y})", "Forwards([{y}])", "Color.BLUE", "Child()", "Pair({y}, {n}).first", "closing_over({y})"),
    *("functools.partial(Pair.first, Pair({y}, 0))", "collections.deque([{y}], 3)", "types.SimpleNamespace(v={y})"),
    *("collections.defaultdict(list, k={y})", "torch.full((5000,), {n}.0)[::2500]", "np.arange({n})[-2:]"),
    *("nn.Sequential(nn.Linear(2, 2), nn.Tanh())", "project.NOTHING", "inspect.Parameter.empty", "Block()"),
    *("dataclasses.MISSING", "CFG", "CFG.optim", "CFG.tags", "project.TABLE", "REGISTRY", "object()"),
]
OBJECTS = [
    *(f"{{x}} = {value}" for value in VALUES),
    *("isinstance({x}, list) and {x} is not CFG.tags and {x}.append({y})", "Base.level = [{n}]"),
    "isinstance({x}, dict) and {x}.update(loop={y})",
    "isinstance({x}, nn.Module) and {x}.register_forward_hook(lambda module, inputs, out: out + {n})",
    "Color.BLUE.mood = 'mood {n}'",
]
MODULES = [
    *("project.SCALE = {n}", "project.SCALE = 1", "CFG.optim.lr = {n}", "project.CFG.tags.append({n})"),
    *("project.WORDS += map(str, range(20_000 + {n}))", "project.TABLE += {n}", "project.TABLE = torch.ones({n})"),
    *("REGISTRY['k{n}'] = closing_over({y})", "REGISTRY.clear()", "project.EXTRA = {y}", "Block.width = {n}"),
    *("vars(project).pop('EXTRA', None)", "Block.forward = lambda self, x: x + {n}"),
    *("project.helper = lambda x: -x * {n}", "for seen in project.helper.__defaults__ or (): seen.append({n})"),
    *("F.silu = lambda x: x * {n}", "F.silu = silu", "nn.Tanh.forward = lambda self, x: x - {n}"),
    *("nn.Tanh.forward = tanh_forward", "textwrap.dedent = lambda text: text * {n}", "np.seterr(divide='raise')"),
    "np.set_printoptions(precision={n} % 7 + 1)",
]


def in_a_fork(function):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(function(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        data = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(data)


def check(shell, seed, rounds):
    rng, name, story = random.Random(seed), f"project_{seed}", []
    pathlib.Path(f"{name}.py").write_text(PROJECT)

    def run(cell):
        story.append(cell)
        assert shell.run_cell(cell + "\npass", store_history=True).success, "\n".join(story[1:])

    run(START.format(name=name))
    try:
        for _ in range(rounds):
            for _ in range(rng.randint(2, 6)):
                x, y, z = rng.choices("abcd", k=3)
                run(rng.choice(rng.choice([OBJECTS, MODULES])).format(x=x, y=y, z=z, n=rng.randrange(2, 99)))
            expected = [in_a_fork(shell.user_ns["observe"])] * 2
            run("found = launch(observe, display='none').rank_values")
            assert shell.user_ns["found"] == expected, "\n".join(
                map(str, [*story[1:], shell.user_ns["found"], expected])
            )
            run("%%ddp 2 --devices cpu --display none\nfound = nbddp.gather(observe())")
            assert shell.user_ns["found"] == expected, "\n".join(
                map(str, [*story[1:], shell.user_ns["found"], expected])
            )
    finally:
        run(END)
