"""Handles, mapped tensors, memory maps, proxies, weak dicts and custom operators."""

# %%
import multiprocessing
import os
import weakref

import numpy as np
import torch

import nbddp


def launch(job):
    return nbddp.notebook_launch(job, nprocs=2, devices="cpu").rank_values


weight, buffer = torch.ones(1, requires_grad=True), torch.zeros(10_000)
handle = weight.register_hook(lambda grad: grad * 10)


def gradients():
    weight.sum().backward(), handle.remove(), weight.sum().backward()
    return weight.grad.item(), len(torch.ones(20_000, out=buffer.resize_(0)))


assert launch(gradients) == [(11, 20_000)] * 2

cache = weakref.WeakValueDictionary(weight=weight)
assert launch(lambda: cache["weight"] is weight) == [True, True]

np.save("old.npy", np.ones(4)), np.save("new.npy", np.zeros(4))
mapped = np.load("old.npy", mmap_mode="r")
os.replace("new.npy", "old.npy")
assert launch(lambda: mapped.sum()) == [4, 4]


@torch.library.custom_op("nbddp_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_autograd(lambda context, grad: grad * 3)
differentiate = lambda: torch.autograd.grad(torch.ops.nbddp_tests.triple(weight) + triple(weight), weight)  # noqa: E731
handle.remove()
assert launch(lambda: differentiate()[0].item()) == [6, 6]

with multiprocessing.get_context("fork").Manager() as manager:
    shared = manager.list()
    launch(lambda: shared.append(nbddp.rank()))
    assert sorted(shared) == [0, 1]
