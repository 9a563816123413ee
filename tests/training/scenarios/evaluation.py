"""An evaluation counts each sample once, and its results come in order, whatever its loop does."""

# %%
from torch.utils.data import DataLoader, DistributedSampler

layer = nn.Linear(1, 1)


def collect(x):
    return nbddp.gather(x, cat=True)


class Collector:
    def __init__(self):
        self.parts = []

    def add(self, x):
        self.parts.append(collect(x))


@torch.inference_mode()
def evaluate(length, size):
    data = torch.arange(float(length))
    batches, collector, total = nbddp.loader(data, size), Collector(), 0.0
    odd = nbddp.gather([each for x in batches for each in x[x % 2 == 1].tolist()], cat=True)
    assert odd == data[1::2].tolist(), (length, size, odd)
    assert sum(nbddp.gather(sum(map(len, batches)))) == length, (length, size)
    for x in batches:
        collector.add(x)
    assert torch.cat(collector.parts).tolist() == data.tolist()
    for x in batches:
        total += nbddp.mean(x.mean(), weight=len(x)) * sum(nbddp.gather(len(x)))
    assert_close(total, data.sum())
    padded = nbddp.loader(DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False)))
    assert nbddp.gather([each for x in padded for each in x.tolist()], cat=True) == data.tolist()


launch(lambda: [evaluate(length, size) for length in (1, 2, 7, 11, 13) for size in (1, 4)], nprocs=3)
# %%
assert "Warning" not in SHOWN and not NOTES, SHOWN


@torch.no_grad()
def with_a_collective(length, size):
    own = []
    for x in nbddp.loader(torch.arange(length), size):
        dist.barrier()
        own += x.tolist()
    return nbddp.gather(own, cat=True)


assert launch(with_a_collective, 9, 4).value == list(range(9))
# %%
assert "Warning" not in SHOWN
assert launch(with_a_collective, 5, 1).value == list(range(5))
# %%
assert "a sum of your own counts them" in SHOWN


@torch.no_grad()
def predict(x):
    return layer(x)


def with_no_grad_inside(length, size):
    data, count, outputs = torch.arange(float(length))[:, None], 0, []
    for _, x in enumerate(nbddp.loader(data, size)):
        outputs.append(nbddp.gather(predict(x), cat=True))
    for x in nbddp.loader(data, size):
        with torch.no_grad():
            count += len(layer(x))
    assert sum(nbddp.gather(count)) == length
    assert_close(torch.cat(outputs), predict(data))


launch(lambda: [with_no_grad_inside(*each) for each in [(11, 4), (9, 4), (11, 32), (5, 1)]])


def forgetful(length, workers=0):
    net, data = nbddp.prepare(layer), torch.arange(float(length))[:, None]
    outputs = [net(x) for x in nbddp.loader(data, 4, num_workers=workers)]
    assert sum(nbddp.gather(sum(map(len, outputs)))) == length
    assert_close(nbddp.gather(torch.cat(outputs), cat=True), layer(data))


launch(lambda: (forgetful(11), forgetful(9), forgetful(11, workers=2)))
# %% raises RuntimeError
assert "Warning" not in SHOWN
launch(forgetful, 3)
# %%
assert "torch.no_grad()" in SHOWN
assert launch(lambda: nbddp.gather(torch.cat(list(nbddp.loader(range(9), 4))), cat=True)).value.tolist() == [*range(9)]
# %%
assert "filled up for training" in SHOWN
