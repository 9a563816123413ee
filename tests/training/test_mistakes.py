"""Each silent mistake gets one warning, and correct code gets none."""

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

    def with_validation(net):
        whole, part = DataLoader(data, 16), DataLoader(data, 16, sampler=DistributedSampler(data))
        batches = nbddp.loader(data, 16, shuffle=True)
        for _ in range(3):
            epochs(net, batches, 1)
            with torch.no_grad():
                [net(x) for x, _ in (*whole, *part)]
"""

MISTAKES = {
    "TRAINING APART": [
        "epochs(model, nbddp.loader(data, 16))",
        "model.head.reset_parameters(); epochs(model, nbddp.loader(data, 16))",
    ],
    "drifting apart": [
        "nbddp.prepare(model), epochs(model, nbddp.loader(data, 16))",
        "sharded(data, DDP(model).module)",
        "unfreeze_late()",
        "model.body.requires_grad_(False), (net := DDP(model)), model.requires_grad_(), sharded(data, net)",
    ],
    "same whole dataset": [
        "epochs(DDP(model), DataLoader(data, 16))",
        "epochs(nbddp.prepare(model), DataLoader(data, 16, shuffle=True, num_workers=1))",
        "epochs(DDP(model), DataLoader(Augmented(), 16, shuffle=True))",
        "epochs(DDP(model), DataLoader(Stream(), 16))",
    ],
    "datasets that differ": [
        "sharded(random_split(data, [128, 32])[0], DDP(model))",
        "epochs(DDP(model), nbddp.loader(random_split(data, [128, 32])[0], 16))",
        "sharded(TensorDataset(X[torch.randperm(160)], Y), DDP(model))",
    ],
    "same order": [
        "epochs(DDP(model), DataLoader(data, 16, sampler=DistributedSampler(data)), 4)",
        "net = DDP(model); [epochs(net, DataLoader(data, 16, sampler=DistributedSampler(data)), 1) for _ in 'ab']",
    ],
}

CORRECT = [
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


def notes_of(kernel, body):
    return kernel.run(f"def job():\n    {body}\nlaunch(job, in_place=False);").notes


@pytest.mark.parametrize("words", MISTAKES)
@pytest.mark.anywhere
def test_a_mistake_gets_one_warning(trainer, words):
    trainer.run(SETUP)
    for body in MISTAKES[words]:
        notes = notes_of(trainer, body)
        assert len(notes) == 1 and words in notes[0], (body, notes)
    notes = trainer.run(f"%%ddp 2 --devices cpu\n{MISTAKES[words][0]};").notes
    assert len(notes) == 1 and words in notes[0]


@pytest.mark.slow
def test_correct_code_gets_none(trainer):
    trainer.run(SETUP)
    assert {body: notes for body in CORRECT if (notes := notes_of(trainer, body))} == {}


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
