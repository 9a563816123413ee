"""Blocks around a launch, `exit`, argparse, views, exceptions as data, and objects with a state dict."""

# %%
import argparse

import numpy
import torch

import nbddp

model = torch.nn.Linear(4, 1)


def launch(job, **options):
    return nbddp.notebook_launch(job, nprocs=2, devices="cpu", **options).value


def modes(_=None):
    out = model(torch.ones(4, device="cpu"))
    return out.dtype, out.is_inference(), torch.empty(1).device.type


for block in (torch.autocast("cpu", torch.float16), torch.inference_mode(), torch.device("meta")):
    with block:
        assert launch(modes) == modes() and nbddp.parallel_map(modes, [0], nprocs=1, devices="cpu") == [modes()]
assert launch(modes) == (torch.float32, False, "cpu")


# %%
class BadRow(Exception):
    def __init__(self, row, why):
        super().__init__(f"row {row}: {why}")
        self.row = row


parser, table, skipped = argparse.ArgumentParser(), {"a": 1}, [BadRow(3, "empty")]
parser.add_argument("--resume", default=argparse.SUPPRESS)
keys = table.keys()


def job():
    if not table:
        exit()
    table["b"] = 2
    return vars(parser.parse_args([])), list(keys), str(skipped[0]), skipped[0].row


assert launch(job) == ({}, ["a", "b"], "row 3: empty", 3)
# %% %%ddp 2 --devices cpu
assert job() == ({}, ["a", "b"], "row 3: empty", 3) and callable(quit)


# %%
arrays = [numpy.zeros(size) for size in (20, 20_000)]
tails = [torch.from_numpy(each[10:]) for each in arrays]


def write():
    for tail in tails:
        tail[0] += 1
    return [each[10] for each in arrays]


assert launch(write) == [1, 1]
# %% %%ddp
assert write() == [1, 1]
# %%
assert write() == [2, 2]
# %% %%ddp
assert write() == [3, 3]


# %%
class Counter:
    start = at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]

    def __getstate__(self):
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__.update(state)


class Stream(Counter):
    def __iter__(self):
        for self.at in range(self.start, 5):  # noqa: B020
            yield self.at


stream, counter = Stream(), Counter()
assert [launch(lambda: (len(list(stream)), setattr(counter, "at", 4)))[0] for _ in range(2)] == [5, 5]
assert vars(stream) == vars(counter) == {"at": 4}
# %% %%ddp
assert len(list(stream)) == 5
# %%
assert len(list(stream)) == 5
