"""accelerate's usual lines, spread over cells, with the notebook's own use of the model in between."""

# %%
import torch
from accelerate import Accelerator

model = torch.nn.Linear(4, 1)
opt = torch.optim.AdamW(model.parameters())
batches = own_batches = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
# %% %%ddp 2 --devices cpu
accelerator = Accelerator(mixed_precision="bf16")
model, opt, batches = accelerator.prepare(model, opt, batches)


def epoch():
    model.train()
    for x in batches:
        opt.zero_grad(), accelerator.backward(model(x).square().mean()), opt.step()


epoch()
# %%
assert batches is own_batches and "forward" not in vars(model) and type(opt) is torch.optim.AdamW
model.eval()
# %% %%ddp
epoch()
# %% %%ddp --fresh
accelerator = Accelerator(mixed_precision="bf16")
model, opt, batches = accelerator.prepare(model, opt, batches)
epoch()
# %%
assert opt.state[model.weight]["step"] == 6
