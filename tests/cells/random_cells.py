"""Runs random cells in a real shell, plain or under %%ddp, beside a model: the same cells run by `exec`."""

import contextlib
import io
import random
import types
from unittest import mock

import numpy as np
import torch

from nbddp._kernel.cells.cell_diff import Needs
from nbddp._kernel.cells.manager import cells

MAGIC = "%%ddp 2 --devices cpu --display none"
NAMES = "abcdef"
CHECKED = [*NAMES, "fn", "Cls", "K"]

START = """
import numpy as np, torch
K = 1
def fn(): return K
class Cls:
    shared = [0]
    def get(self): return 0
a, b, c, d, e, f = [1], {"k": 2}, torch.zeros(3), np.zeros(3), Cls(), 5
"""

# So that the tensors of 5,000 values count as too large to come back.
SETUP = """
@nbddp.rank_setup
def lower_the_limit():
    __import__("nbddp._rank.jobs.changes", fromlist=["_"]).MOST_DATA = 10_000

class Unloadable:
    def __getstate__(self): return 1
    def __setstate__(self, state): raise OSError("not on a rank")
unloadable = Unloadable()
"""

# Long enough to be tracked in blocks.
LONG = [
    *("[{{'k': [i]}} for i in range(128 + {n})]", "[(torch.full((3,), 1.0 * i), i) for i in range(128 + {n})]"),
    *("[np.full(3, i) for i in range(128 + {n})]", "[Cls() for i in range(128 + {n})]", "[*range(128 + {n})]"),
    *("{{'k': [{n}]}} | {{i: [i] for i in range(70)}}", "list(torch.zeros(128 + {n}, 3).clone())"),
]
WITH_LONG = [
    *(f"{{x}} = {value}" for value in LONG),
    *(
        "{x}[{n}]['k'].append({n})",
        "{x}[{n}][0].data.add_(1)",
        "{x}[{n}][0] = {n}",
        "{x}[{n}].v = {y}",
        "{x}.reverse()",
    ),
    *("{x} = {y}[{n}]", "{x} = {y}[::-1]", "{x}[{n}] = {y}[{n}]", "{x} = {y}[{n}]['k']", "{x} = {y}[{n}][0][1:]"),
]

WITH_TENSORS = [
    *("{x} = [torch.zeros(3), {y}]", "{x} = torch.zeros(5000)", "{x} = {{'k': np.zeros(3000)}}", "{x}[0].add_(1)"),
    *("{x} += 1", "{x}.data.add_(1)", "{x}[0] = {n}", "{x}['k'][0] = {n}", "{x} = {y}", "{x} = [{y}]", "del {x}"),
    *("{x}.pop().add_(1)", "{x} = {y}[1:]", "{x}.append({y})", "{x} = {n}"),
]

VALUES = [
    *("{n}", "[{n}]", "{{'k': {n}}}", "{{{n}}}", "Cls()", "fn()", "fn", "(lambda: K + {n})"),
    *("torch.full((3,), {n}.0)", "torch.full((5000,), {n}.0)", "np.full(3, {n}.0)", "torch.nn.Linear(1, 1)"),
    *("{y}", "{y}", "[{y}, {z}]", "({y}, {n})", "{{'k': {y}}}", "{y}[0]", "{y}['k']", "{y}[1:]", "{y}.v"),
    *("{y}.get()", "{y}()", "{y}.numpy()", "{y} + 1", "{y}.pop()", "{y}.weight", "bytearray(2)"),
]
STATEMENTS = [
    *(f"{{x}} = {value}" for value in VALUES),
    *("{x}.append({n})", "{x}.append({y})", "{x}['k'] = {y}", "{x}[0] = {n}", "{x}[0] = {y}", "{x} += 1"),
    *("{x}.add({n})", "{x}.v = {y}", "{x}.v = {n}", "{x}.clear()", "{x}[0].append({n})", "{x}['k'][0] = {n}"),
    *("{x}.data.add_(1)", "{x}.eval()", "{x}.weight.data.fill_({n})", "{x}.requires_grad_(False)", "del {x}.v"),
    *("del {x}", "{x}, {y} = {y}, {x}", "K = {n}", "Cls.shared.append({n})", "Cls.level = {n}"),
    "def fn(): return K * {n}",
    "def fn():\n    global K\n    K += 1\n    return K",
    "def fn(): return [{y}]",
    "class Cls:\n    shared = [{n}]\n    def get(self): return K + {n}",
]


def describe(namespace):
    """The values, with each mutable object numbered so that aliases show."""
    seen = {}

    def walk(item):
        if isinstance(item, (int, float, str, np.generic, type(None))):
            return item
        if isinstance(item, tuple):
            return tuple(map(walk, item))
        if id(item) in seen:
            return "same as", seen[id(item)][0]
        seen[id(item)] = len(seen), item
        if isinstance(item, (torch.Tensor, np.ndarray)):
            return type(item).__name__, item.shape, item.flatten()[:3].tolist(), getattr(item, "requires_grad", None)
        if isinstance(item, torch.nn.Module):
            return item.training, walk(item.weight), walk(getattr(item, "v", None))
        if isinstance(item, (list, bytearray)):
            return [walk(each) for each in item]
        if isinstance(item, (dict, set)):
            return {key: walk(item[key]) for key in item} if isinstance(item, dict) else sorted(item)
        if isinstance(item, types.FunctionType):
            return item.__code__.co_consts, item.__code__.co_names, walk(vars(item).get("v"))
        if isinstance(item, type):
            return [walk(getattr(item, name, None)) for name in ("shared", "level", "get")]
        return walk(type(item)), walk(vars(item).get("v"))

    return {name: walk(namespace[name]) for name in CHECKED if name in namespace}


def replay(cells):
    namespace = {"__name__": "model"}
    for cell in cells:
        exec(cell, namespace)
    return namespace


def random_cell(rng, history, statements):
    """Statements that run without error after the history. Linear layers get fixed weights."""
    lines = []
    while len(lines) < rng.randint(1, 3):
        x, y, z = (rng.choice(NAMES) for _ in range(3))
        line = rng.choice(statements).format(x=x, y=y, z=z, n=rng.randrange(2, 99))
        line += f"; {x}.weight.data.fill_(1); {x}.bias.data.fill_(1)" * ("Linear" in line)
        with contextlib.suppress(Exception):
            namespace = replay([*history, *lines, line])
            values = [namespace.get(name) for name in NAMES]
            # Autograd graphs and tensors' attributes are beside the point here.
            if not any(torch.is_tensor(each) and (each.grad_fn or vars(each)) for each in values):
                lines.append(line)
    return "\n".join(lines)


class Notebook:
    """Each step is a method. Only what a step looks at is brought from the ranks, so values stay there for long."""

    def __init__(self, shell, seed, statements):
        self.shell, self.rng, self.statements = shell, random.Random(seed), statements
        self.history, self.story = [START], []
        self.run(START + SETUP)
        shell.user_ns["describe"] = describe

    def run(self, cell, error=None):
        self.story.append(cell)
        # A traceback that is shown would count as an error of the cell that runs all this.
        with contextlib.redirect_stderr(io.StringIO()) as notes, mock.patch.object(self.shell, "showtraceback"):
            raised = self.shell.run_cell(cell + "\npass").error_in_exec
        self.expect(raised and type(raised).__name__, error, raised)
        self.expect(
            [line for line in notes.getvalue().splitlines() if line[7:] != "Restarting the ranks, as asked."], []
        )

    def expect(self, found, expected, *more):
        assert found == expected, "\n---\n".join(map(str, [*self.story[-40:], found, expected, *more]))

    def next_cell(self):
        self.history.append(random_cell(self.rng, self.history, self.statements))
        return self.history[-1]

    def some_names(self, most):
        names = [name for name in CHECKED if name in replay(self.history)]
        return self.rng.sample(names, min(len(names), most))

    def plain(self):
        self.run(self.next_cell())

    def on_ranks(self):
        self.run(f"{MAGIC}\n{self.next_cell()}")

    def keep(self):
        self.run(f"{MAGIC} --keep {','.join(self.some_names(2))}\n{self.next_cell()}")

    def error(self):
        self.run(f"{MAGIC}\n{self.next_cell()}\ndist.barrier()\n1 / nbddp.rank()", "ZeroDivisionError")

    def failed_load(self):
        """None of this cell happens, and what the notebook had changed is still sent with the next."""
        self.run(f"{MAGIC}\n{random_cell(self.rng, self.history, self.statements)}\nunloadable, a, b, c", "OSError")

    def pull(self):
        (name,) = self.some_names(1)
        self.run(f"{MAGIC}\n{name}")
        self.run(f"%ddp pull {name}")

    def push(self):
        (name,) = self.some_names(1)
        self.run(f"{name}\n%ddp push {name}")

    def restart(self):
        self.run(self.rng.choice(["%ddp stop", f"{MAGIC} --fresh"]))

    def look(self, most=2, magic=""):
        names, model = self.some_names(most), replay(self.history)
        self.expect(
            [name for name in CHECKED if name in self.shell.user_ns], [name for name in CHECKED if name in model]
        )
        seen = f"describe(dict(zip({names}, [{', '.join(names)}])))"
        self.run(f"{magic}\nseen = nbddp.gather({seen})")
        expected = describe({name: model[name] for name in names})
        self.expect(self.shell.user_ns["seen"], [expected] * (2 if magic else 1))
        return names

    def look_on_ranks(self, most=2):
        """Their own namespaces are right too, and then nothing is left to send."""
        names = self.look(most, MAGIC)
        changes = cells.current().replica.diff(Needs(names)).changes
        self.expect((changes.bindings, changes.updates), ({}, []))


def check(shell, seed, steps, *, long=False, staying=False):
    statements = [*STATEMENTS, *(WITH_LONG * 8 if long else ()), *(WITH_TENSORS * 4 if staying else ())]
    notebook = Notebook(shell, seed, statements)
    weights = {"plain": 8, "on_ranks": 10, "error": 1, "failed_load": 0.5, "pull": 1, "push": 1, "restart": 0.5}
    weights |= {"keep": 4, "look": 3, "look_on_ranks": 1} if staying else {}
    for step in notebook.rng.choices(list(weights), list(weights.values()), k=steps):
        getattr(notebook, step)()
        if not staying:
            notebook.look(len(CHECKED))
    notebook.look_on_ranks(len(CHECKED))
    notebook.look(len(CHECKED))
