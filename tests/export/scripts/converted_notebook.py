"""As nbconvert would write it: no guard, and no seed, so each of torchrun's processes has other data and weights."""

import os
import pathlib
import signal
import time

import torch
from torch import nn

import nbddp

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 1)

    def forward(self, x):
        return self.layer(x)


data = torch.utils.data.TensorDataset(torch.randn(8 * SIZE * 4, 6), torch.randn(8 * SIZE * 4, 1))
model = Net()
opt = torch.optim.Adam(model.parameters(), 0.01)
history = []


def train(fails=False, stops=False):
    net = nbddp.prepare(model)
    for x, y in nbddp.loader(data, 8, shuffle=True):
        loss = (net(x) - y).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        nbddp.log(loss=loss)
        history.append(loss.item())
        if fails and nbddp.rank() == 1:
            raise KeyError("no such key")
    nbddp.save({"model": net, "filler": torch.ones(200_000)})
    assert nbddp.restore({"filler": torch.zeros(200_000)})["filler"].all()
    print("trained on rank", nbddp.rank())
    if stops and nbddp.is_main():
        os.kill(os.getpid(), signal.SIGINT)
    while stops:
        net(x).sum().backward()
        opt.step()
        time.sleep(0.01)
    return os.getpid(), data.tensors[0].sum().item(), Net()


def raises(kind, **options):
    try:
        nbddp.notebook_launch(train, display="none", **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def weight():
    return model.layer.weight.tolist()


def agree(value):
    return nbddp.gather(value) == [value] * SIZE


assert f"nprocs=7, but torchrun has started {os.environ['LOCAL_WORLD_SIZE']}" in str(raises(ValueError, nprocs=7))

before, random_state, env = weight(), torch.get_rng_state(), dict(os.environ)
run = nbddp.notebook_launch(train, seed=1, bring_back=["history"], run_dir="first", display="none")
pids, sums, nets = zip(*run.rank_values, strict=True)
assert run.status == "finished" and len(pids) == SIZE and pids[RANK] == os.getpid()
assert len(set(sums)) == 1 and type(nets[0]) is Net and Net.forward.__globals__ is globals()
assert before != weight() == run.weights["layer.weight"].tolist() and len(history) == len(run.metrics["loss"]) == 4
assert opt.state[model.layer.weight]["step"] == 4 and run.output(1) == "trained on rank 1\n"
assert torch.equal(random_state, torch.get_rng_state()) and env == dict(os.environ) and nbddp.last_run() is run
assert not torch.distributed.is_initialized() and run.checkpoints.last.exists()

# A failure is every process's, and leaves the objects as they were. The next launch works.
before = weight()
assert raises(KeyError, kwargs={"fails": True}, max_restarts=1).args == ("no such key",) and weight() == before
assert "already holds a run" in str(raises(FileExistsError, run_dir="first"))
again = [nbddp.notebook_launch(train, seed=2, in_place=False, display="none") for _ in range(2)]
assert again[0].weights["layer.weight"].tolist() == again[1].weights["layer.weight"].tolist() != before == weight()

assert nbddp.parallel_map(lambda item: item * 2, range(9), display="none") == list(range(0, 18, 2))


def sharded(weights):
    net = nbddp.prepare(large, shard=True, weights=weights)
    net(torch.ones(2, 6)).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()


if torch.__version__ >= "2.9":
    with torch.device("meta"):
        large = Net()
    trained = [nbddp.notebook_launch(sharded, (each,), display="none").weights for each in ("first", None)]
    assert torch.allclose(trained[0]["layer.bias"] - 0.2, trained[1]["layer.bias"])

# The script has a process group of its own from here on, and the launches leave it up.
assert agree(weight())
stopped = raises(nbddp.Interrupted, kwargs={"stops": True})
assert stopped.run.status == "stopped" and weight() != before and agree(weight())
pathlib.Path(f"done-{RANK}").touch()
