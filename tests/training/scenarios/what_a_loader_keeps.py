"""A DataLoader's class, its sampler and their epochs hold through `nbddp.loader`."""

# %%
import itertools

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler

data = torch.arange(24)


def flat(batches):
    return [each for batch in batches for each in batch.tolist()]


def over_all(make, **options):
    return sorted(itertools.chain(*launch(lambda: flat(make()), **options).rank_values))


class Scaled(DataLoader):
    factor = 1

    def __iter__(self):
        self.factor *= 2
        for batch in super().__iter__():
            yield batch * self.factor


class FirstFour(DataLoader):
    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.islice(super().__iter__(), 4)


def scaled():
    batches = nbddp.loader(Scaled(data, 4))
    first, batches.factor = flat(batches), 10
    return len(batches), first, flat(batches), batches.factor


assert launch(scaled).value == (3, list(range(0, 48, 4)), list(range(0, 480, 40)), 20)
assert over_all(lambda: nbddp.loader(FirstFour(data, 2))) == list(range(8))
assert launch(lambda: len(nbddp.loader(FirstFour(data, 2)))).value == 2


class OwnIterator(DataLoader):
    """As torchdata's StatefulDataLoader, which also seeds a generator as it is made."""

    def _get_iterator(self):
        return super()._get_iterator()


class OfNoLength(Sampler):
    def __iter__(self):
        return iter(data.view(-1, 3).tolist())

    def __len__(self):
        raise ValueError("as PyTorch Geometric's DynamicBatchSampler")


by_rank = lambda: OwnIterator(data, 4, True, generator=torch.Generator().manual_seed(nbddp.rank()))  # noqa: E731
assert over_all(lambda: nbddp.loader(by_rank())) == list(range(24))
assert over_all(lambda: nbddp.loader(DataLoader(data, batch_sampler=OfNoLength()))) == list(range(24))


# A DistributedSampler gives what it gives in a plain DataLoader: a subclass too, and one over a part of the data.
class Evens(DistributedSampler):
    def __iter__(self):
        return (at // 2 * 2 for at in super().__iter__())


def like_a_plain_one():
    for sampler in Evens(data), DistributedSampler(data[:15], seed=3), DistributedSampler(data[:15], drop_last=True):
        for options in {"batch_size": 4, "sampler": sampler}, {"batch_sampler": BatchSampler(sampler, 3, True)}:
            plain = DataLoader(data, **options)
            ours = nbddp.loader(plain)
            for epoch in 5, 5, 2:
                sampler.set_epoch(epoch)
                assert len(ours) == len(plain) and flat(ours) == flat(plain), (sampler, options)


launch(like_a_plain_one)
made_here = DistributedSampler(data, num_replicas=2, rank=0)
assert over_all(lambda: nbddp.loader(data, 4, sampler=made_here)) == list(range(24))


class ByEpoch(Sampler):
    def __init__(self):
        self.seed = 0

    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        return iter([self.seed] * 4)


def given(epochs, through_the_loader=False):
    batches, seen = nbddp.loader(data, 2, sampler=(sampler := ByEpoch())), []
    for epoch in epochs:
        (batches.sampler if through_the_loader else sampler).set_epoch(epoch)
        seen.append(flat(batches)[0])
    return seen


assert launch(given, [0, 0, 7]).value == launch(given, [0, 0, 7], True).value == [0, 0, 7]
assert launch(lambda: [flat(each)[0] for each in [nbddp.loader(data, 2, sampler=ByEpoch())] * 3]).value == [0, 1, 2]


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(24).tolist()


assert over_all(lambda: nbddp.loader(data, 4, sampler=Endless(), limit=600)) == sorted(list(range(24)) * 200)

# Its own generator gives one process's order, whoever looks at a batch.
make = lambda size: DataLoader(data, size, shuffle=True, generator=torch.Generator().manual_seed(1))  # noqa: E731


def steps(batches):
    return [sorted(nbddp.gather(batch, cat=True).tolist()) for _ in range(2) for batch in batches]


def after_a_look():
    batches = nbddp.loader(make(3))
    if nbddp.is_main():
        next(iter(batches))
    return steps(batches)


assert launch(after_a_look).value == steps(make(6))


class Range(IterableDataset):
    start, end = 0, 8

    def set_epoch(self, epoch):
        self.start, self.end = 8 * epoch, 8 * epoch + 8

    def __iter__(self):
        return iter(range(self.start, self.end))


def halve(worker):
    stream = torch.utils.data.get_worker_info().dataset
    stream.start, stream.end = stream.start + 4 * worker, stream.start + 4 * worker + 4


def two_epochs():
    batches = nbddp.loader(Range(), 2, num_workers=4, worker_init_fn=halve)
    for epoch in range(2):
        batches.dataset.set_epoch(epoch)
        yield from batches


assert over_all(two_epochs) == list(range(16))
# %% raises TypeError
nbddp.loader(FirstFour(data, 2), batch_size=3)
# %%
assert "Give it batch_size" in SHOWN
