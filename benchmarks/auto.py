"""A one-GPU loop under auto=True on two ranks, beside the loop rewritten for DDP, and beside one process on one core.

All three do the same steps on the same whole batch, and the loop times itself after its first steps.
"""

from kernel import COMMON, Kernel, compare, main, report, verdict

ROUNDS = 5

LOOP = """
import time, nbddp
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(by_hand):
    model = new_model().train()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if by_hand:
        model = nn.parallel.DistributedDataParallel(model)
        batches = DataLoader(data, BATCH // 2, sampler=DistributedSampler(data))
    else:
        batches = DataLoader(data, BATCH, shuffle=True)
    for step, batch in enumerate(batches):
        if step == WARM_UP:
            began = time.perf_counter()
        loss = loss_of(model, *batch)
        opt.zero_grad(), loss.backward(), opt.step()
    return (time.perf_counter() - began) / (len(batches) - WARM_UP)
"""
IMAGES = """
BATCH, WARM_UP = 128, 3
data = TensorDataset(torch.randn(13 * BATCH, 3, 32, 32), torch.arange(13 * BATCH) % 10)
def loss_of(model, x, y): return F.cross_entropy(model(x), y)
"""
RESNET_20 = """
def layer(wide_in, wide, stride=1, size=3):
    return nn.Sequential(nn.Conv2d(wide_in, wide, size, stride, size // 2, bias=False), nn.BatchNorm2d(wide))

class Block(nn.Module):
    def __init__(self, wide_in, wide):
        super().__init__()
        self.first, self.second = layer(wide_in, wide, wide // wide_in), layer(wide, wide)
        self.skip = nn.Identity() if wide == wide_in else layer(wide_in, wide, 2, 1)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))

def new_model():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    return nn.Sequential(layer(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
"""
# With random weights, since a benchmark has no network.
DISTILGPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
BATCH, WARM_UP = 16, 2
data = TensorDataset(torch.randint(50_000, (5 * BATCH, 64)))
def new_model(): return GPT2LMHeadModel(GPT2Config(n_layer=6))
def loss_of(model, ids): return model(ids, labels=ids).loss
"""
TINY = """
BATCH, WARM_UP = 64, 50
data = TensorDataset(torch.randn(500 * BATCH, 64), torch.arange(500 * BATCH) % 10)
def new_model(): return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
def loss_of(model, x, y): return F.cross_entropy(model(x), y)
"""


def measure(title: str, setup: str, rounds: int) -> tuple[float, float]:
    """The throughput under auto, over that of DDP and that of one process."""
    with Kernel(COMMON + LOOP + setup) as kernel:
        launches = {
            "auto=True, two ranks": "[False], 2, auto=True",
            "hand-written DDP, two ranks": "[True], 2",
            "one process, one thread": "[False], 1",
        }
        contenders = {
            name: lambda how=how: kernel.number(f"print(nbddp.notebook_launch(train, {how}).value)")
            for name, how in launches.items()
        }
        auto, by_hand, alone = compare(f"A step of {title}", contenders, rounds, warm_up=0)
    return by_hand / auto, alone / auto


def judge(title: str, setup: str, rounds: int) -> None:
    of_ddp, of_one = measure(title, setup, rounds)
    verdict(f"{title}: auto / hand-written DDP", of_ddp, 0.9, at_least=True)
    verdict(f"{title}: auto / one process", of_one, 1.5, at_least=True)


def resnet() -> None:
    judge("ResNet-20", IMAGES + RESNET_20, ROUNDS)


def distilgpt2() -> None:
    judge("distilgpt2", DISTILGPT2, 3)


def tiny() -> None:
    """No target: here the checks and the joining cost more than the step."""
    of_ddp, of_one = measure("a two-layer perceptron", TINY, ROUNDS)
    report("auto / hand-written DDP", f"{of_ddp:9.3f}")
    report("auto / one process", f"{of_one:9.3f}")


if __name__ == "__main__":
    main(resnet, distilgpt2, tiny)
