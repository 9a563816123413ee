"""A launch or a cell that reads a `datasets.IterableDataset` leaves it as full as one pass in the notebook does."""

# %%
import datasets

import nbddp

stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4).map(lambda row: row)


def count():
    return sum(1 for _ in stream)


assert [nbddp.notebook_launch(count, nprocs=2, devices="cpu").value for _ in range(2)] == [40, 40]
# %% %%ddp 2 --devices cpu
assert count() == 40
stream.set_epoch(3)
# %%
assert count() == 40 and stream.epoch == 3
# %% %%ddp
assert count() == 40
