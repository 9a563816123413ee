import timm
import timm.loss
import timm.utils
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
model = timm.create_model("test_resnet", num_classes=3)
opt, average = create_optimizer_v2(model, "adamw", 0.01), timm.utils.ModelEmaV3(model, 0.9)
schedule, progress = CosineLRScheduler(opt, 8, t_in_epochs=False), torch.nn.Module()
progress.steps = 0
data = TensorDataset(torch.randn(16, 3, 32, 32), torch.randint(3, (16,)))


def train():
    net = torch.nn.parallel.DistributedDataParallel(model.train())
    (sampler := DistributedSampler(data)).set_epoch(progress.steps)
    for x, y in DataLoader(data, 4, sampler=sampler):
        with torch.autocast("cpu", torch.bfloat16):
            loss = timm.loss.LabelSmoothingCrossEntropy()(net(x), y)
        opt.zero_grad(), loss.backward(), opt.step(), average.update(model)
        progress.steps += 1
        schedule.step_update(progress.steps)


def evaluate():
    x, y = data.tensors
    return torch.nn.functional.cross_entropy(model.eval()(x), y).item()


def more_results():
    return average.state_dict()
