import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(opt, 3, 0.5)
batches = DataLoader(TensorDataset(torch.randn(64, 6), torch.randn(64, 1)), 8)


def train():
    accelerator = Accelerator(mixed_precision="bf16")
    net, optimizer, mine, scheduler = accelerator.prepare(model.train(), opt, batches, schedule)
    for x, y in mine:
        accelerator.backward(torch.nn.functional.mse_loss(net(x), y))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()


def evaluate():
    x, y = batches.dataset.tensors
    net = Accelerator(mixed_precision="bf16").prepare(model.eval())
    return torch.nn.functional.mse_loss(net(x), y).item()
