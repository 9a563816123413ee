"""`nbddp.loader` with samplers, with a DataLoader, made in the notebook, and with a dataset that changes."""

# %%
import torch
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler

import nbddp


def on_ranks(make):
    return nbddp.notebook_launch(lambda: [each.tolist() for each in make()], nprocs=2, devices="cpu").rank_values


def flat(ranks):
    return sorted(each for batches in ranks for batch in batches for each in batch)


evens = WeightedRandomSampler([1.0, 0.0] * 8, 8, replacement=False)
assert flat(on_ranks(lambda: nbddp.loader(range(16), 2, sampler=evens))) == list(range(0, 16, 2))

buckets = [[0, 1, 2], [3], [4, 5], [6, 7]]
assert on_ranks(lambda: nbddp.loader(range(8), batch_sampler=buckets)) == [buckets[::2], buckets[1::2]]

for given in (
    DataLoader(range(16), 4, shuffle=True, collate_fn=lambda rows: -torch.tensor(rows)),
    DataLoader(range(0, -16, -1), batch_sampler=BatchSampler(range(16), 4, False)),
):
    ranks = on_ranks(lambda given=given: nbddp.loader(given))
    assert flat(ranks) == list(range(-15, 1)) and [len(batches) for batches in ranks] == [2, 2]

made_here = nbddp.loader(range(64), 8, shuffle=True)
first, second = on_ranks(lambda: made_here), on_ranks(lambda: made_here)
assert first != second and flat(first) == flat(second) == list(range(64))


class ByEpoch(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


def epochs():
    batches = nbddp.loader(data := ByEpoch(), 2, num_workers=2)
    for data.epoch in range(3):
        yield from batches


assert on_ranks(epochs) == [[[0, 0], [1, 1], [2, 2]]] * 2
# %% raises ValueError
nbddp.loader(range(16), 2, sampler=evens, shuffle=True)
