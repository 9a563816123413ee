"""A torchmetrics metric has each sample once, wherever it was counted."""

# %%
import torch
import torchmetrics

import nbddp

total, area = torchmetrics.SumMetric(), torchmetrics.classification.BinaryAUROC()
both = torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.MaxMetric()])
scores, labels = torch.rand(4, 2, 10), torch.randint(2, (4, 2, 10))


def count(part):
    total.update(1 + nbddp.rank()), both.update(1.0 + nbddp.rank())
    area.update(scores[part, nbddp.rank()], labels[part, nbddp.rank()])


def check(parts):
    assert total.compute() == 3 * parts and both.compute() == {"MeanMetric": 1.5, "MaxMetric": 2}
    expected = torchmetrics.functional.classification.binary_auroc(scores[:parts].flatten(), labels[:parts].flatten())
    torch.testing.assert_close(area.compute(), expected)


for part in range(2):
    nbddp.notebook_launch(count, (part,), nprocs=2, devices="cpu")
    check(part + 1)
# %% %%ddp 2 --devices cpu --display text
count(2)
# %%
assert "Differ" not in SHOWN and not NOTES
check(3)
# %% %%ddp
count(3)
# %% %%ddp
check(4)
# %%
check(4)
