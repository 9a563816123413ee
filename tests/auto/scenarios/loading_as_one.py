"""A plain DataLoader gives one process's batches, random augmentation included, and each sample is read once."""

# %%
import random

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


class Rows(Dataset):
    def __init__(self, noise_from=99):
        self.noise_from, self.own, self.shift = noise_from, np.random.default_rng(0), 0

    def __len__(self):
        return 23

    def __getitem__(self, at):
        print(f"<{at}>", flush=True)
        noise = random.random() + np.random.rand() + self.own.random() + torch.rand(()) if at >= self.noise_from else 0
        return {"x": torch.full((at % 3 + 1,), at + self.shift + float(noise)), "name": at}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.rand(2) + at for at in range(worker.id if worker else 0, 11, worker.num_workers if worker else 1))


def pad(rows):
    return nn.utils.rnn.pad_sequence([row["x"] for row in rows], batch_first=True), [row["name"] for row in rows]


def two_epochs(noise_from, shuffle=True, **options):
    if "num_workers" in options:  # the kernel cannot spawn workers for a class of its own
        options["multiprocessing_context"] = "spawn" if nbddp.world_size() > 1 else "fork"
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    batches = DataLoader(Rows(noise_from), 3, shuffle=shuffle, collate_fn=pad, **options)
    return [(batch, torch.rand(())) for _ in range(2) for batch in batches]


for options in [
    {"noise_from": 99},
    {"noise_from": 0},
    {"noise_from": 0, "num_workers": 3, "persistent_workers": True},
]:
    run = launch(lambda options=options: two_epochs(**options), auto=True)
    reads = [run.output(rank).count("<") for rank in range(2)]
    assert sum(reads) == 46 and min(reads) > 10, (options, reads)
    assert_close(run.rank_values, [two_epochs(**options)] * 2, rtol=0, atol=0)
# %%
(note,) = NOTES
assert "num_workers=2 or more" in note


def the_rest():
    found, rows = [two_epochs(14, shuffle=False)], Rows()
    for batch in DataLoader(rows, 2, collate_fn=pad):
        rows.shift += 1
        found.append(batch)
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    loaders = (
        DataLoader(Stream(), 2),
        DataLoader(Stream(), 2, **forked),
        DataLoader(Rows(0), 2, collate_fn=pad, **forked),
    )
    return found, list(map(list, loaders))


assert_close(launch(the_rest, nprocs=3, auto=True).rank_values, [the_rest()] * 3, rtol=0, atol=0)
