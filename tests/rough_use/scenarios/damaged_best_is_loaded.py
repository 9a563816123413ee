# A best.pt with a damaged byte is refused on a resume, and so is a damaged last.pt by load_run.
# %%
import pathlib

import pytest
import torch

import nbddp

model = torch.nn.Linear(64, 1)


def train():
    nbddp.save({"model": model}, score=0.1, mode="min")
    nbddp.save({"model": model}, score=0.9, mode="min")


def evaluate():
    nbddp.restore({"model": model}, which="best")
    return model.weight.tolist()


best = pathlib.Path(nbddp.notebook_launch(train, nprocs=2, run_dir="r").checkpoints.best)
content, good = bytearray(best.read_bytes()), model.weight.tolist()
content[content.index(model.weight.detach().numpy().tobytes()) + 3] ^= 0x40
best.write_bytes(content)
with pytest.raises(ValueError, match=r"best\.pt is truncated or damaged"):
    nbddp.notebook_launch(evaluate, nprocs=2, run_dir="r", resume=True)
assert model.weight.tolist() == good
best.replace(best.with_name("last.pt"))
with pytest.raises(ValueError, match="damaged"):
    nbddp.load_run("r").weights
