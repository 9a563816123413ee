"""State in a module's functions and generators, values that its import drew at random, and Python's own settings."""

# %%
import csv
import pathlib
import sys

import nbddp

pathlib.Path("deep_settings.py").write_text("LR = 1")
pathlib.Path("deep.py").write_text("""
import functools, random, torch
from deep_settings import LR
PROJECTION, SPLIT, RNG = torch.randn(3), random.sample(range(99), 9), random.Random(0)
@functools.singledispatch
def kind(value): return "any"
def counter(count=0):
    def tick():
        nonlocal count
        return (count := count + 1)
    return tick
tick = counter()
def scaled(by=1): return by * scaled.factor
scaled.factor = 1
class Outer:
    class Inner: size = 1
""")
import deep
import deep_settings

deep.kind.register(int, lambda value: "int"), deep.tick(), deep.RNG.seed(5)
deep.scaled.__defaults__, deep.scaled.factor, deep.Outer.Inner.size, deep_settings.LR = (2,), 3, 4, 5
limit, sys.modules["its_old_name"] = csv.field_size_limit(999), deep


def look():
    drawn = deep.PROJECTION.tolist(), deep.SPLIT, deep.RNG.random()
    settings = deep.LR, deep_settings.LR, csv.field_size_limit(), __import__("its_old_name") is deep
    return drawn, deep.kind(1), deep.tick(), deep.scaled(), deep.Outer.Inner.size, settings


found = nbddp.notebook_launch(look, nprocs=2, devices="cpu").rank_values
assert found == [look()] * 2 and found[0][1:] == ("int", 2, 6, 4, (1, 5, 999, True))
csv.field_size_limit(limit)
