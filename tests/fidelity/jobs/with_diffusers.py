import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

torch.manual_seed(0)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
model = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
opt, average, noising = torch.optim.AdamW(model.parameters()), EMAModel(model.parameters()), DDPMScheduler(10)
batches = torch.utils.data.DataLoader(torch.randn(16, 1, 8, 8), 4)


def loss_of(net, images):
    generator = torch.Generator().manual_seed(0)
    noise, times = torch.randn(images.shape, generator=generator), torch.arange(len(images)) % 10
    return torch.nn.functional.mse_loss(net(noising.add_noise(images, noise, times), times).sample, noise)


def train():
    accelerator = Accelerator(mixed_precision="bf16")
    net, optimizer, mine = accelerator.prepare(model.train(), opt, batches)
    for images in mine:
        accelerator.backward(loss_of(net, images))
        optimizer.step(), optimizer.zero_grad(), average.step(model.parameters())


def evaluate():
    return loss_of(model.eval(), batches.dataset).item()


def more_results():
    return average.shadow_params
