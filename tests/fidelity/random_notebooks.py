"""Random plain cells, %%ddp cells, launches, pulls, errors and restarts, beside a model of docs/magic.md's rules."""

import contextlib
import copy
import io
import itertools
import random
from unittest import mock

NAMES = "abc"
MAGIC = "%%ddp 2 --devices cpu --display none"


class Model:
    """Each variable is a list: the notebook's, and each rank's. What is sent on demand is here sent at once."""

    def __init__(self):
        self.notebook, self.ranks = {}, [{}, {}]

    def assign(self, name, value):
        for side in (self.notebook, *self.ranks):
            side[name] = copy.copy(value)

    def differing(self):
        return [name for name in NAMES if self.ranks[0][name] != self.ranks[1][name]]

    def lose_the_ranks(self):
        for name in NAMES:
            self.assign(name, self.notebook[name])


class Notebook:
    def __init__(self, shell, seed):
        self.shell, self.rng, self.model = shell, random.Random(seed), Model()
        self.numbers, self.story = itertools.count(10, 10), []

    def run(self, cell, error=None):
        self.story.append(cell)
        # A traceback that is shown would count as an error of the cell that runs all this.
        with contextlib.redirect_stderr(io.StringIO()), mock.patch.object(self.shell, "showtraceback"):
            raised = self.shell.run_cell(cell, store_history=True).error_in_exec
        self.expect(raised and type(raised).__name__, error, raised)

    def expect(self, found, expected, *more):
        assert found == expected, "\n---\n".join(map(str, [*self.story[-40:], found, expected, *more]))

    def assign(self, name):
        value = self.rng.choice([[next(self.numbers)], self.model.notebook.get(name, [])])  # even an equal one
        self.run(f"{name} = {value}")
        self.model.assign(name, value)

    def change(self, name):
        self.run(f"{name}.append({(number := next(self.numbers))})")
        self.model.assign(name, [*self.model.notebook[name], number])

    def launch(self, name):
        number, back = next(self.numbers), self.rng.random() < 0.5
        job = f"lambda: {name}.append({number} + nbddp.rank()) or {name}"
        self.run(f"found = launch({job}, bring_back={back}, display='none').rank_values")
        self.expect(self.shell.user_ns["found"], [[*self.model.notebook[name], number + rank] for rank in range(2)])
        if back:
            self.model.assign(name, [*self.model.notebook[name], number])

    def cell(self, name):
        number, who = next(self.numbers), self.rng.choice([(0, 1), (0, 1), (0,), (1,)])
        value, other = self.rng.choice([f"{number}", f"{number} + rank"]), self.rng.choice(NAMES)
        line = self.rng.choice([f"{name} = [{value}]", f"{name}.append({value})", f"{name} = [*{other}, {value}]"])
        fails = self.rng.choice([None, None, None, 0, 1])
        ending = "" if fails is None else f"dist.barrier()\nif rank == {fails}: 1 / 0"
        self.run(
            f"{MAGIC}\nrank = nbddp.rank()\nif rank in {who}: {line}\n{ending}",
            None if fails is None else "ZeroDivisionError",
        )
        for rank in who:
            exec(line, {"rank": rank} | self.model.ranks[rank], self.model.ranks[rank])
        if 0 in who:
            self.model.notebook[name] = copy.copy(self.model.ranks[0][name])

    def look(self, name):
        self.run(f"{MAGIC}\nfound = nbddp.gather({name})")
        self.expect(self.shell.user_ns["found"], [each[name] for each in self.model.ranks])

    def pull(self, name):
        self.look(name)
        rank = self.rng.randrange(2)
        self.run(f"%ddp pull {name} --rank {rank}")
        self.model.notebook[name] = copy.copy(self.model.ranks[rank][name])

    def push(self, name):
        self.run(f"%ddp push {name}")
        self.model.assign(name, self.model.notebook[name])

    def restart(self, _):
        self.run(self.rng.choice(["%ddp stop", f"{MAGIC} --fresh\npass"]))
        self.model.lose_the_ranks()

    def crash(self, _):
        for name in NAMES:  # what the notebook has changed since is not lost
            self.look(name)
        lost = self.model.differing()
        self.run(f"{MAGIC}\nif nbddp.rank(): os._exit(3)\ndist.barrier()", "WorkerError")
        self.model.lose_the_ranks()
        for name in lost:
            self.run(f"{MAGIC}\nfound = {name}", "RuntimeError")
            self.rng.choice([self.push, self.assign])(name)


def check(shell, seed, steps):
    notebook = Notebook(shell, seed)
    for name in NAMES:
        notebook.assign(name)
    weights = {"assign": 2, "change": 2, "launch": 1, "cell": 8, "look": 4, "pull": 2, "push": 1, "restart": 1}
    for step in notebook.rng.choices([*weights, "crash"], [*weights.values(), 0.5], k=steps):
        getattr(notebook, step)(notebook.rng.choice(NAMES))
        notebook.expect({name: shell.user_ns[name] for name in NAMES}, notebook.model.notebook)
    for name in NAMES:
        notebook.look(name)
