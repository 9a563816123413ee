"""Runs random cells in a real shell, plain or under %%ddp, beside a model: the same cells run by `exec`."""

import contextlib
import io
import random
import types

import numpy as np
import torch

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


def check(shell, seed, cells, *, long=False):
    rng, history, shown = random.Random(seed), [START], []
    shell.run_cell(START)
    for _ in range(cells):
        history.append(random_cell(rng, history, [*STATEMENTS, *WITH_LONG * 8] if long else STATEMENTS))
        shown.append("%%ddp 2 --devices cpu --display none\n" * (rng.random() < 0.55) + history[-1] + "\npass")
        with contextlib.redirect_stderr(io.StringIO()) as notes:
            result = shell.run_cell(shown[-1])
        story = "\n---\n".join(shown[-12:])
        assert result.success and not notes.getvalue(), f"{story}\n{result.error_in_exec!r}{notes.getvalue()}"
        expected = describe(replay(history))
        assert describe(shell.user_ns) == expected, f"{story}\n{describe(shell.user_ns)}\n{expected}"

    # The ranks' own namespaces, not only rank 0's reports of them, are right too.
    names = [name for name in CHECKED if name in shell.user_ns]
    shell.user_ns["describe"] = describe
    shell.run_cell(f"%%ddp\nseen = nbddp.gather(describe(dict(zip({names}, [{', '.join(names)}]))))").raise_error()
    assert shell.user_ns["seen"] == [expected] * 2
