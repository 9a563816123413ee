"""Each silent mistake is put right or ends the job, and correct code gets no word."""

import pytest

SETUP = """
    from torch.utils.data import *

    data = TensorDataset(X, Y)

    def epochs(call, batches, count=2, each=lambda epoch: None):
        for epoch in range(count):
            each(epoch)
            for x, y in batches:
                opt.zero_grad()
                F.mse_loss(call(x), y).backward()
                opt.step()

    def sharded(dataset, call):
        sampler = DistributedSampler(dataset)
        epochs(call, DataLoader(dataset, 16, sampler=sampler), each=sampler.set_epoch)

    class Augmented(Dataset):
        def __len__(self): return len(X)
        def __getitem__(self, at): return X[at] + torch.randn(6), Y[at]

    class Generated(Dataset):
        def __len__(self): return 64
        def __getitem__(self, at): return torch.randn(6), torch.randn(1)

    class ByRank(Augmented):
        def __getitem__(self, at): return X[at] + nbddp.rank(), Y[at]

    class Cached(Dataset):
        def __init__(self): self.cache, self.owner = [None] * len(X), os.getpid()
        def __len__(self): return len(X)
        def __getitem__(self, at):
            self.cache[at] = data[at]
            return data[at]

    class Stream(IterableDataset):
        def __init__(self, step=1): self.step = step
        def __iter__(self): return (data[at] for at in range(nbddp.rank() % self.step, 160, self.step))

    def local_sgd(net):
        with net.no_sync():
            epochs(net, nbddp.loader(data, 16))

    def joined(net):
        for _ in range(3):
            with net.join():
                epochs(net, DataLoader(Subset(data, range(40 + 50 * nbddp.rank())), 10), 1)

    def unfreeze_late():
        model.body.requires_grad_(False)
        net = nbddp.prepare(model)
        epochs(net, nbddp.loader(data, 1), 1), model.requires_grad_(), epochs(net, nbddp.loader(data, 1), 1)

    def accumulate(net):
        for x, y in nbddp.loader(data, 16):
            with net.no_sync():
                net(x).sum().backward()
            net(x).sum().backward(), opt.step(), opt.zero_grad()

    def one_short_fit(call):
        fresh = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in nbddp.loader(data, 40):
            fresh.zero_grad(), F.mse_loss(call(x), y).backward(), fresh.step()

    def two_bare_steps():
        fresh = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            fresh.zero_grad(), F.mse_loss(model(X), Y).backward(), fresh.step()

    def probe_on_rank_0(net):
        if nbddp.is_main():
            before = snapshot(model)
            two_bare_steps(), model.load_state_dict(before)
        one_short_fit(net)

    def folds_with_one_temperature():
        scale = nn.Parameter(torch.ones(()))
        for fold in range(3):
            net = nbddp.prepare(copy.deepcopy(model))
            fresh = torch.optim.SGD([*net.parameters(), scale], lr=0.1)
            if nbddp.is_main():
                __import__("gc").collect()
            for x, y in nbddp.loader(data, 40):
                fresh.zero_grad(), F.mse_loss(net(x) * scale, y).backward(), fresh.step()

    @torch.no_grad()
    def rank_0_evaluates_alone_first():
        count = lambda rows: sum(map(len, nbddp.loader(rows, 16)))
        if nbddp.is_main():
            count(X[:50])
        count(X[50:])

    def with_validation(net):
        whole, part = DataLoader(data, 16), DataLoader(data, 16, sampler=DistributedSampler(data))
        batches = nbddp.loader(data, 16, shuffle=True)
        for _ in range(3):
            epochs(net, batches, 1)
            with torch.no_grad():
                [net(x) for x, _ in (*whole, *part)]
"""

MISTAKES = {
    "training apart": [
        "epochs(model, nbddp.loader(data, 16))",
        "model.head.reset_parameters(); epochs(model, nbddp.loader(data, 16))",
    ],
    "replicas have come apart": [
        "sharded(data, DDP(model).module)",
        "model.body.requires_grad_(False), (net := DDP(model)), model.requires_grad_(), sharded(data, net)",
    ],
    "same whole dataset": [
        "epochs(DDP(model), DataLoader(data, 16))",
        "epochs(nbddp.prepare(model), DataLoader(data, 16, shuffle=True, num_workers=1))",
        "epochs(DDP(model), DataLoader(Augmented(), 16, shuffle=True))",
        "epochs(DDP(model), DataLoader(Stream(), 16))",
    ],
    "datasets that differ": [
        "sharded(TensorDataset(X[torch.randperm(160)], Y), DDP(model))",
        "epochs(DDP(model), nbddp.loader(Subset(data, torch.randperm(160)[:128].tolist()), 16))",
    ],
}

CORRECT = [
    "nbddp.prepare(model), epochs(model, nbddp.loader(data, 16))",
    "unfreeze_late()",
    "sharded(random_split(data, [128, 32])[0], DDP(model))",
    "epochs(DDP(model), DataLoader(data, 16, sampler=DistributedSampler(data)), 4)",
    "folds_with_one_temperature()",
    "rank_0_evaluates_alone_first()",
    "epochs(nbddp.prepare(model), nbddp.loader(data, 2, shuffle=True))",
    "sharded(data, DDP(model))",
    "sharded(random_split(data, [128, 32], torch.Generator().manual_seed(0))[0], DDP(model))",
    "sharded(Augmented(), DDP(model))",
    "cached = Cached(); [cached[at] for at in range(nbddp.rank(), 160, 2)]; sharded(cached, DDP(model))",
    "epochs(DDP(model), DataLoader(data, 16, sampler=DistributedSampler(data, shuffle=False)))",
    "model.head.reset_parameters(); epochs(model, DataLoader(data, 16, shuffle=True))",  # a model per rank
    "epochs(DDP(model), DataLoader(Subset(data, range(nbddp.rank(), 160, 2)), 16, shuffle=True))",
    "epochs(DDP(model), DataLoader(TensorDataset(X + nbddp.rank(), Y), 16))",
    "epochs(DDP(model), DataLoader(Generated(), 16))",
    "epochs(DDP(model), DataLoader(ByRank(), 16))",
    "epochs(DDP(model), DataLoader(Stream(2), 16))",
    "epochs(DDP(model), nbddp.loader(Stream(), 16))",
    "epochs(DDP(model), DataLoader(data, 16, sampler=RandomSampler(data, True, 64)))",
    "epochs(DDP(model), ((x[nbddp.rank() :: 2], y[nbddp.rank() :: 2]) for x, y in DataLoader(data, 16)))",
    "epochs(DDP(model), (batch for at, batch in enumerate(DataLoader(data, 16)) if at % 2 == nbddp.rank()))",
    "local_sgd(DDP(model))",
    "accumulate(DDP(model))",
    "net = DDP(model); [one_short_fit(net) for _ in range(20)]",
    "probe_on_rank_0(DDP(model))",
    "DDP(model); [two_bare_steps() for _ in range(20)]",  # the same steps on every rank
    "joined(nbddp.prepare(model))",
    "with_validation(nbddp.prepare(model))",
]


def launched(body):
    return f"def job():\n    {body}\nlaunch(job, in_place=False);"


@pytest.mark.parametrize("words", MISTAKES)
@pytest.mark.anywhere
def test_a_mistake_ends_the_job(trainer, words):
    trainer.run(SETUP)
    for source in (*map(launched, MISTAKES[words]), f"%%ddp 2 --devices cpu\n{MISTAKES[words][0]};"):
        assert words in trainer.fail(source, "WorkerError").error["evalue"], source


@pytest.mark.slow
def test_correct_code_gets_no_word(trainer):
    trainer.run(SETUP)
    assert {body: shown for body in CORRECT if (shown := trainer.run(launched(body)).stderr)} == {}


def test_the_checks_add_no_collective(trainer):
    trainer.run(SETUP)

    @trainer.run
    def _():
        def job():
            net, counts = DDP(model), []
            for x, y in nbddp.loader(data, 1):  # noqa: F821
                counts.append(dist.group.WORLD._get_sequence_number_for_group())
                epochs(net, [(x, y)], 1)  # noqa: F821
            return [after - before for before, after in zip(counts, counts[1:])]

        counts = launch(job).value
        assert counts[:1] + counts[2:] == [1] * 78, counts  # in its second step DDP agrees on its buckets
