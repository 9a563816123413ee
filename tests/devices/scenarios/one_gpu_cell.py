"""With auto, a program that names the first GPU runs on each rank's own, and has one process's numbers."""

# %%
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
X, Y, first = torch.randn(22, 1, 5, 5), torch.arange(22) % 3, f"{KIND}:0"


class Images(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        return X[at], Y[at]


def start():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))


def train(model, mixed=False):
    torch.manual_seed(2), gpu.set_device(0)
    opt, scaler = torch.optim.SGD(model.to(first).parameters(), 0.1), torch.amp.GradScaler(KIND, 256.0, enabled=mixed)
    losses = []
    for x, y in DataLoader(Images(), 8, shuffle=True):
        with torch.autocast(KIND, enabled=mixed):
            out = model(x.to(KIND) + torch.randn(x.shape, device=first) / 10)
            loss = F.cross_entropy(out, y.to(torch.device(KIND, 0)))
        opt.zero_grad(), scaler.scale(loss).backward(), scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0), scaler.step(opt), scaler.update()
        losses.append(loss.item())
    torch.save(model.state_dict(), "best.pt")
    assert {each.device for each in torch.load("best.pt").values()} == {out.device} == {nbddp.device()}
    return losses, {name: each.cpu() for name, each in model.state_dict().items()}


for mixed, close in [(False, 1e-4), (True, 2e-2)]:
    alone = nbddp.notebook_launch(lambda mixed=mixed: train(start(), mixed), nprocs=1).value
    run = nbddp.notebook_launch(lambda mixed=mixed: train(start(), mixed), nprocs=2, auto=True)
    assert_close(run.rank_values, [alone] * 2, rtol=close, atol=close)
model = start().to(first)
# %% %%ddp 2 --auto
assert not NOTES, NOTES
losses, weights = train(model)
layers = nn.Sequential(nn.Linear(2, 64), nn.Dropout(0.5)).to(first)
masks = {tuple(row) for _ in range(2) for row in (layers(torch.randn(4, 2, device=first)) == 0).tolist()}
# %%
assert not NOTES and len(masks) == 8 and model[0].weight.device == torch.device(first), NOTES
assert_close(model.state_dict(), weights, check_device=False)
assert_close((losses, weights), nbddp.notebook_launch(lambda: train(start()), nprocs=1).value, rtol=1e-4, atol=1e-4)
