"""What the job reaches is in the script as it was typed, and nothing else is."""

# %%
import dataclasses
import functools
import json
import xml.dom.minidom
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path

LR = 5e-2  # found by hand
UNUSED = 3
DTYPE, WHERE, LIMITS = torch.float64, Path("/data/set"), {"low": float("-inf"), "sizes": (1, 2)}
Point = namedtuple("Point", "x y")


def helper():
    return "the stale version"


def never_called():
    return json.dumps(UNUSED), Counter()


# %%
def twice(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


# Counts twice.
@twice
@functools.cache
def helper():
    """Line one.

    Line two.
    """
    return 21  # half of it


@dataclasses.dataclass
class Config:
    width: int = 4
    layers: list = dataclasses.field(default_factory=lambda: [1])


class Tied(nn.Module):
    def __init__(self, config: "Config"):
        super().__init__()
        self.body = nn.Sequential(OrderedDict(first=nn.Linear(config.width, 2)))
        self.limits, self.config = LIMITS, config


if True:

    def indented():
        return """a
  b"""


config = Config()
tied = alias = Tied(config)
optimizer = torch.optim.SGD(tied.parameters(), LR)
rows = [{"x": torch.full([2], at), "point": Point(at, 0)} for at in range(600)]


def job(scale, extra=None):
    assert alias is tied and tied.limits is LIMITS and tied.config is config and type(tied) is Tied
    assert optimizer.param_groups[0]["params"][0] is tied.body.first.weight and type(rows[5]["point"]) is Point
    node = xml.dom.minidom.Text.__name__
    return helper() * scale, LR, DTYPE, WHERE, indented(), node, tied.body.first.bias.tolist(), int(rows[599]["x"][0])


text, script = exported(job, 2, seed=7)
assert script["job"](2) == job(2) and script["tied"] is not tied, text
for typed in ("LR = 5e-2  # found by hand\n", "# Counts twice.\n@twice\n@functools.cache\n", "21  # half of it\n"):
    assert typed in text, text
for absent in ("stale", "UNUSED", "never_called", "json", "Counter", "noqa", "numpy"):
    assert absent not in text, text
assert text.count("load_objects") == 1 and text.endswith("    nbddp.run_script(job, args=(2,), seed=7)\n"), text

# %%
# A definition keeps what it was defined with, and gets what was assigned to it since.
DROPOUT, GONE = 0.1, 5


class Base:
    version = 1


class Child(Base):
    rate, count = 1, 0
    table = torch.rand(3)
    size = GONE

    def describe(self, dropout=DROPOUT, *, twice=DROPOUT * 2):
        return dropout, twice

    def replaced(self):
        return "old"


@dataclasses.dataclass
class Options:
    dropout: float = DROPOUT


older = Child()


# %%
class Base:
    version = 2


def new_method(self):
    return "new"


DROPOUT, Child.count, Child.replaced = 0.5, 9, new_method
del GONE


def job():
    child = Child()
    found = child.describe(), child.version, Base.version, child.count, child.replaced(), child.size
    return *found, Child.table.tolist(), DROPOUT, Options().dropout, type(older) is Child


text, script = exported(job)
assert script["job"]() == job() and job()[:3] == ((0.1, 0.2), 1, 2), text


# %%
# An object of an older version of its class keeps that version.
class Child:
    def describe(self):
        return "the newest"


def job():
    return older.describe(), Child().describe()


text, script = exported(job)
assert script["job"]() == job() == ((0.1, 0.2), "the newest"), text

# %%
# Closures, lambdas and local classes, a registry that decorators fill, and a default that is a stored object.
REGISTRY, vocabulary = {}, list(map(str, range(500)))


def register(cls):
    REGISTRY[cls.__name__] = cls
    return cls


@register
class Embedding(nn.Module):
    def __init__(self, words=vocabulary):
        super().__init__()
        self.words = words


def make_scaler(factor):
    calls = 0

    def scale(x):
        nonlocal calls
        calls += 1  # counted
        return x * factor + calls

    class Local:
        def __init__(self):
            super().__init__()
            self.__hidden = factor

        @property
        def hidden(self):
            return self.__hidden

        @hidden.setter
        def hidden(self, value):
            self.__hidden = value

    return scale, Local(), UNUSED


scale, local, _ = make_scaler(3)
scale(0)
steps = [lambda x: x + 1, lambda x, by=4: x * by * LR, functools.partial(scale)]
square = lambda x: x * x  # noqa: E731
embedding = Embedding()


def job():
    local.hidden += 1
    assert embedding.words is vocabulary is REGISTRY["Embedding"]().words
    return [step(2) for step in steps], scale(1), local.hidden, square(3)


text, script = exported(job)
assert script["job"]() == job() and "calls += 1  # counted" in text and "UNUSED" not in text, text


# %% %%time
def timed():
    return "under a magic"  # and still as typed


# %%
text, script = exported(lambda: timed())
assert 'return "under a magic"  # and still as typed' in text and "load_objects" in text, text

# %%
# Code that may have set a library's attribute gets a line only where it has.
import tarfile
import types

import numpy as np

options, layer = types.SimpleNamespace(), nn.ReLU(inplace=True)
for key, value in {"low": float("-inf"), "best": float("inf"), "last": float("nan")}.items():
    setattr(options, key, value)
layer.forward = torch.tanh
for owner in (tarfile.TarFile,):
    owner.errorlevel, owner.debug = 2, 0


def job():
    return layer(torch.zeros(1)).item(), options.best, np.ones(1).item(), tarfile.TarFile.errorlevel


text, script = exported(job)
tarfile.TarFile.errorlevel = 1
assert "tarfile.TarFile.errorlevel = 2\n" in text, text
assert not any(each in text for each in (".nan =", ".inf =", "Module.forward", ".debug")), text
