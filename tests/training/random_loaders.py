"""Random DataLoaders, each run through `nbddp.loader` on the ranks and compared with itself in one process."""

import random

import torch
from torch.utils import data

import nbddp


class Rows(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, at):
        return torch.tensor(at)


class Stream(data.IterableDataset):
    """It splits itself between workers, and with `by_rank` unevenly between ranks."""

    def __init__(self, length, shuffles=False, by_rank=False, batched=0):
        self.length, self.shuffles, self.by_rank, self.batched = length, shuffles, by_rank, batched

    def __iter__(self):
        items, worker = list(range(self.length)), data.get_worker_info()
        if worker is not None:
            items = items[worker.id :: worker.num_workers]
        if self.by_rank:
            size = nbddp.world_size()
            items = [each for each in items if min(each % (size + 2), size - 1) == nbddp.rank()]
        if self.shuffles:
            random.shuffle(items)
        items = torch.tensor(items, dtype=torch.int64)
        return iter(items.split(self.batched) if self.batched and len(items) else items)


class Packer:
    """Batches of random sizes, with no length."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        rest = torch.randperm(self.length).tolist()
        while rest:
            size = random.randint(1, 4)
            batch, rest = rest[:size], rest[size:]
            yield batch


class Negating(data.DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


class Sliced(data.DataLoader):
    """It makes its batches without torch's help."""

    def __iter__(self):
        return iter(torch.arange(len(self.dataset)).split(self.batch_size))


def make(kind, length, size, workers):
    """The loader, the samples of one process's pass, and whether that has them in this order."""
    rows, everything, rank, ranks = Rows(length), list(range(length)), nbddp.rank(), nbddp.world_size()

    def plain(source=rows, **options):
        return data.DataLoader(source, size, num_workers=workers, **options)

    def batched(sampler):
        return data.DataLoader(rows, batch_sampler=sampler, num_workers=workers)

    backwards, half, own = everything[::-1], everything[: length // 2 + 1], everything[rank::ranks]
    return {
        "in order": lambda: (plain(), everything, True),
        "shuffled": lambda: (plain(shuffle=True), everything, False),
        "own generator": lambda: (
            plain(shuffle=True, generator=torch.Generator().manual_seed(rank)),
            everything,
            False,
        ),
        "sampler": lambda: (plain(sampler=backwards), backwards, True),
        "subset": lambda: (plain(sampler=data.SubsetRandomSampler(half)), half, False),
        "batch sampler": lambda: (batched(data.BatchSampler(backwards, size, False)), backwards, True),
        "packer": lambda: (batched(Packer(length)), everything, False),
        "index lists": lambda: (
            data.DataLoader(rows, None, sampler=data.BatchSampler(everything, size, False), num_workers=workers),
            everything,
            True,
        ),
        "distributed": lambda: (plain(sampler=data.DistributedSampler(half, shuffle=False)), half, True),
        "split sampler": lambda: (plain(sampler=data.SubsetRandomSampler(own)), everything, False),
        "subclass": lambda: (Negating(rows, size, num_workers=workers), [-each for each in everything], True),
        "own batches": lambda: (Sliced(rows, size), everything, True),
        "stream": lambda: (plain(Stream(length)), everything, workers <= ranks),
        "shuffled stream": lambda: (plain(Stream(length, shuffles=True)), everything, False),
        "split stream": lambda: (plain(Stream(length, shuffles=True, by_rank=True)), everything, False),
        "batched stream": lambda: (data.DataLoader(Stream(length, batched=size), None), everything, True),
    }[kind]()


KINDS = ["in order", "shuffled", "own generator", "sampler", "subset", "batch sampler", "packer", "index lists"]
KINDS += ["distributed", "split sampler", "subclass", "own batches", "stream", "shuffled stream", "split stream"]
KINDS += ["batched stream"]


def check(kind, length, size, workers):
    given, wanted, is_ordered = make(kind, length, size, workers)
    batches, ranks = nbddp.loader(given), nbddp.world_size()
    arrange = list if is_ordered else sorted
    model = torch.nn.Linear(1, 1)
    net, opt, trained = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.0), []
    for batch in batches:
        net(batch[:, None].float()).mean().backward(), opt.step()
        trained.append(batch.tolist())
    everyones = nbddp.gather(trained)
    seen = [each for rank in everyones for batch in rank for each in batch]
    assert len(set(map(len, everyones))) == 1 and set(seen) == set(wanted), "training"
    assert len(seen) - len(wanted) <= (ranks - 1) * max(size, 4) * max(1, workers), "repeats in training"

    with torch.no_grad():
        after = nbddp.gather([each for batch in batches for each in batch.tolist()], cat=True)
        assert arrange(after) == arrange(wanted), "a gather after the loop"
        within = [nbddp.gather(batch, cat=True) for batch in batches]
        assert arrange(torch.cat(within).tolist()) == arrange(wanted), "a gather in the loop"


def run(seed, count, most_workers):
    chance, failures = random.Random(seed), []
    for kind in KINDS * count:
        size, ranks = chance.randint(1, 5), nbddp.world_size()
        # A stream must have something for every rank, or a loop with collectives is an error.
        least = (ranks + 2) * size if "stream" in kind or "split" in kind or kind in ("own batches", "subclass") else 1
        case = kind, chance.randint(least, least + 30), size, chance.choice([0, 0, 0, most_workers])
        try:
            check(*case)
        except AssertionError as error:
            failures.append((*case, str(error)))
    return failures
