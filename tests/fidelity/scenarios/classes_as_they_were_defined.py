"""What `__init_subclass__` and metaclasses did is there once, and a class keeps its order and its subclasses."""

# %%
import abc
import pathlib

import torch

import nbddp

pathlib.Path("zoo.py").write_text("""
import torch
BY_NAME = {}
class Animal:
    def __init_subclass__(cls): BY_NAME[cls.name] = cls
class Marked:
    def __init_subclass__(cls): torch.nn.__dict__.setdefault("marked", []).append(cls.__name__)
""")
import zoo


class Cat(zoo.Animal):
    name = "cat"


class Tagged(zoo.Marked):
    pass


class Layer(torch.nn.Module):
    made = 0

    def __init_subclass__(cls, width):
        Layer.made, cls.width = Layer.made + 1, width


class Wide(Layer, width=9):
    pass


class Counted:
    made = 0

    def __init_subclass__(cls):
        Counted.made += 1


class NamedNowhere(Counted):
    pass


class Frozen(abc.ABCMeta):
    def __new__(cls, name, bases, body, prefix):
        return super().__new__(cls, name, bases, {**body, "title": prefix + body["title"]})

    def __init__(cls, name, bases, body, prefix):
        seen.append(name)

    def __setattr__(cls, name, value):
        if not name.startswith("_"):
            raise AttributeError("frozen")
        super().__setattr__(name, value)


seen = []


class Labels(metaclass=Frozen, prefix="my "):
    zebra, title, ant = 0, "labels", 1


def look():
    labels = [name for name in vars(Labels) if not name.startswith("_")], Labels.title, list(seen)
    counted = Counted.made, [each.__name__ for each in Counted.__subclasses__()]
    return labels, counted, (Layer.made, Wide.width), {"cat": Cat} == zoo.BY_NAME, Tagged and list(torch.nn.marked)


expected = (["zebra", "title", "ant"], "my labels", ["Labels"]), (1, ["NamedNowhere"]), (1, 9), True, ["Tagged"]
assert nbddp.notebook_launch(look, nprocs=2, devices="cpu").rank_values == [expected] * 2
assert look() == expected
# %% %%ddp 2 --devices cpu
assert look() == expected


class Narrow(Layer, width=1):
    pass


# %%
class Last(Layer, width=2):
    pass


assert (Layer.made, Narrow.width, Last.width) == (3, 1, 2)
del torch.nn.marked
