"""Each loader has its own orders, `torch.manual_seed` repeats them, and a split is one split."""

# %%
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

data = torch.arange(48)


def whole(batches):
    order = nbddp.gather(torch.cat(list(batches)), cat=True).tolist()
    assert sorted(order) == list(range(48))
    return tuple(order)


def make():
    return nbddp.loader(data, 4, shuffle=True)


def side_by_side():
    first, second, orders = make(), make(), []
    for a, b in (first, second), (first, second), (second, first), (first, first), (make(), make()):
        orders += map(whole, zip(*zip(a, b, strict=True), strict=True))
    return [*orders, whole(first), whole(second)]


def with_a_look_that_stays_open():
    batches, other = make(), make()
    if nbddp.is_main():
        next(look := iter(batches))  # noqa: F841
    return [whole(batches), whole(other), whole(batches)]


for job in side_by_side, with_a_look_that_stays_open:
    orders = launch(job).value
    assert len(set(orders)) == len(orders), job


def seeded(seed, batches=None):
    torch.manual_seed(seed + nbddp.rank())
    batches = batches or make()
    return whole(batches), whole(batches)


def again_and_again():
    batches = make()
    return [seeded(1), seeded(1), seeded(1, batches), seeded(1, batches), seeded(2, batches)]


*equal, other = launch(again_and_again).value
assert set(equal) == {launch(seeded, 1).value} and other != equal[0] and other[0] != other[1]
launch(lambda: (nbddp.is_main() and torch.manual_seed(0), whole(make()), whole(make())))
# %% %%ddp 2 --devices cpu
batches = make()
first = seeded(1, batches)
# %% %%ddp
second = seeded(1, batches)
# %% %%ddp --seed 3
third = whole(batches)
# %% %%ddp --seed 3
fourth = whole(batches)
# %%
assert first == second == equal[0] and third == fourth


def split():
    torch.rand(nbddp.rank())
    with nbddp.main_first():
        parts = random_split(data, [40, 8])
    return [part.indices for part in (*parts, *random_split(data, [0.5, 0.5]))]


ours, theirs = launch(split).rank_values
assert ours == theirs and ours[0][:24] != ours[2]


def seeded_split():
    torch.manual_seed(5 + nbddp.rank())
    return random_split(data, [40, 8])[1].indices


assert launch(seeded_split).rank_values == [seeded_split()] * 2


def without_set_epoch(anew):
    layer, orders = nn.Linear(1, 1), []
    net, opt, sampler = DDP(layer), torch.optim.SGD(layer.parameters(), 0.0), DistributedSampler(data)
    for epoch in range(3):
        batches, seen = DataLoader(data, 8, sampler=DistributedSampler(data) if anew else sampler), []
        if nbddp.is_main():
            next(iter(batches))
        for x in batches:
            net(x[:, None].float()).sum().backward(), opt.step(), seen.extend(x.tolist())
        (wanted := DistributedSampler(data)).set_epoch(epoch)
        orders.append(seen == list(wanted))
    return orders


assert launch(without_set_epoch, False).rank_values == launch(without_set_epoch, True).rank_values == [[True] * 3] * 2


# A loader's own generator goes on from launch to launch, as it does from pass to pass.
seeded, alone = (DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(3)) for _ in range(2))
for _ in range(2):
    assert launch(lambda: torch.cat(list(seeded)).tolist(), auto=True).value == torch.cat(list(alone)).tolist()
    assert sorted(launch(lambda: whole(nbddp.loader(seeded))).value) == sorted(torch.cat(list(alone)).tolist())
    assert torch.equal(seeded.generator.get_state(), alone.generator.get_state())


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(48))


class Counting(torch.utils.data.Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(data.roll(self.passes).tolist())


stream, alone, counting = Shuffled(), Shuffled(), Counting()
assert [launch(lambda: list(stream)).value for _ in range(2)] == [list(alone) for _ in range(2)]
launch(lambda: list(counting))
# %%
assert "Rank 0 changed counting" in SHOWN


def split_with_numpy():
    rows = np.random.permutation(48)[:40]
    layer = nn.Linear(1, 1)
    net, opt = nbddp.prepare(layer), torch.optim.SGD(layer.parameters(), 0.1)
    for (x,) in nbddp.loader(TensorDataset(data[rows, None].float()), 4):
        net(x).sum().backward(), opt.step()
        open("stepped", "w").close()


# %% raises WorkerError
launch(split_with_numpy)
# %%
assert "datasets that differ" in SHOWN and "random_state" in SHOWN and not os.path.exists("stepped")
