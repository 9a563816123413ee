"""On the same ranks, auto takes turns with the helpers. It refuses a model that an earlier cell has sharded."""

# %%
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(24, 4).double(), torch.randn(24, 2).double())
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).double()
opt, whole = torch.optim.Adam(model.parameters(), 0.05), DataLoader(data, 8)
twin, twin_opt = copy.deepcopy((model, opt))


def train(net, opt, batches):
    for x, y in batches:
        opt.zero_grad(), F.mse_loss(net(x), y).backward(), opt.step()


# %% %%ddp 2 --devices cpu
net, halves = nbddp.prepare(model), nbddp.loader(data, 4)
train(net, opt, halves)
# %% %%ddp --auto
for each in (net, model, nbddp.prepare(model)):
    train(each, opt, whole)
# %% %%ddp
train(net, opt, halves), train(nbddp.prepare(model, shard=True), opt, halves)
# %% raises RuntimeError %%ddp --auto
train(model, opt, whole)
# %%
assert "is sharded over the ranks" in SHOWN and "--fresh" in SHOWN
# %% %%ddp --auto --fresh
train(model, opt, whole)
# %%
for _ in range(7):
    train(twin, twin_opt, whole)
assert_close(model.state_dict(), twin.state_dict(), rtol=1e-8, atol=1e-9)
