"""A source that has split itself is used as it is, one that has not is split, and an unclear one is refused."""

# %%
import itertools
import random

from torch.utils.data import IterableDataset


class Files(IterableDataset):
    def __init__(self, names, lines=100):
        self.names, self.lines = names, lines

    def __len__(self):
        return len(self.names) * self.lines

    def __iter__(self):
        return (int(name) * 1000 + line for name in self.names for line in range(self.lines))


class WithALowRank(Files):
    def __init__(self, names):
        super().__init__(names)
        self.rank, self.world_size = nbddp.rank(), nbddp.world_size()


class Unseeded(Files):
    def __iter__(self):
        items = list(super().__iter__())
        random.Random().shuffle(items)
        return iter(items)


class Noise(IterableDataset):
    def __iter__(self):
        return (random.random() for _ in range(40))


def train_on(batches):
    layer, seen = nn.Linear(1, 1), []
    net, opt = nbddp.prepare(layer), torch.optim.SGD(layer.parameters(), 0.0)
    for at, x in enumerate(batches):
        with net.no_sync():
            net(x[:, None].float()).sum().backward()
        if at % 3 == 2:
            opt.step()
        seen += x.tolist()
    return seen


def trained(make, **options):
    return sorted(itertools.chain(*launch(lambda: train_on(nbddp.loader(make(), 10, **options))).rank_values))


names, everything = list("0123"), sorted(Files("0123"))
assert trained(lambda: Files(names[nbddp.rank() :: 2])) == everything
assert launch(lambda: len(nbddp.loader(Files(names[nbddp.rank() :: 2]), 10))).value == 20
assert trained(lambda: Files(names[:3] if nbddp.rank() else names[3:])) == everything  # rank 1 hands batches over
assert trained(lambda: Files(names[3:] if nbddp.rank() else names[:3]), num_workers=2) == everything
assert trained(lambda: WithALowRank(names), already_split=False) == everything
assert trained(lambda: Unseeded("01" if nbddp.rank() else "23"), already_split=True) == everything
assert trained(lambda: torch.arange(40)[nbddp.rank() :: 2], already_split=True) == list(range(40))
assert len(set(trained(Noise))) == 40 and len(set(trained(Noise, already_split=True))) == 80
assert trained(lambda: WithALowRank(names)) == everything


def two_passes(workers):
    batches = nbddp.loader(Noise(), 5, num_workers=workers)
    return [nbddp.gather(torch.cat(list(batches)), cat=True).tolist() for _ in range(2)]


for workers in 0, 2:
    first, second = launch(two_passes, workers).value
    assert len({*first, *second}) == 80
# %% raises ValueError
trained(lambda: WithALowRank([] if nbddp.rank() else names))
# %% raises ValueError
assert "gives rank 1 nothing" in SHOWN
trained(lambda: Unseeded(names))
# %% raises ValueError
assert "already_split=True" in SHOWN
launch(lambda: list(nbddp.loader(range(40), 4, sampler=torch.randperm(40).tolist())))
# %% raises WorkerError
assert "already_split=True" in SHOWN


class OwnGenerator:
    def __init__(self):
        self.chance = random.Random(0)

    def __iter__(self):
        return iter(self.chance.sample(range(40), 40))


def after_a_look():
    batches = nbddp.loader(torch.arange(40), 4, sampler=OwnGenerator())
    train_on(batches)
    if nbddp.is_main():
        next(iter(batches))
    train_on(batches)


launch(after_a_look)
# %%
assert "different orders" in SHOWN
