"""On the device too, a one-GPU loop has one process's results, and ranks that come apart are an error."""

# %%
import contextlib

torch.manual_seed(0)
X, Y = torch.randn(40, 4), torch.randn(40, 2)
model, scale = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.ones(())


class Uneven(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(40).split([30, 10])[nbddp.rank()])


def train(bare):
    twin, temperature = copy.deepcopy(model), nn.Parameter(scale.to(nbddp.device(), copy=True))
    net = nbddp.prepare(twin)
    opt = torch.optim.SGD([*twin.parameters(), temperature], 0.1)
    batches = nbddp.loader(torch.utils.data.TensorDataset(X, Y), 8 // nbddp.world_size())
    for at, (x, y) in enumerate(batches, 1):
        with net.no_sync() if at % 3 else contextlib.nullcontext():
            features = nbddp.gather((twin if bare else net)(x), cat=True)
            ((features.mean(0) - y).square().mean() * temperature).backward()
        if at in (3, 5):
            nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 0.3), opt.step(), opt.zero_grad()
    with torch.no_grad():
        predictions = nbddp.gather(torch.cat([net(x) for x in nbddp.loader(X[:11], 4)]), cat=True)
    assert predictions.device.type == KIND
    return predictions.cpu(), temperature.item()


def read_a_split_stream():
    net, opt, seen = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.1), []
    for rows in nbddp.loader(Uneven(), 5):
        net(X[rows.cpu()]).sum().backward(), opt.step()
        seen += rows.tolist()
    return nbddp.gather(seen, cat=True)


def jobs():
    return train(False), train(True), sorted(read_a_split_stream())


alone = nbddp.notebook_launch(train, (False,), 1).value
for wrapped, bare, seen in nbddp.notebook_launch(jobs, nprocs=2).rank_values:
    assert_close([wrapped, bare], [alone, alone], atol=1e-5, rtol=1e-5)
    assert seen == list(range(40))
# %% raises WorkerError %%ddp 2
net, opt = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.1 + nbddp.rank())
net(X).sum().backward(), opt.step()
# %%
assert "rates differ" in SHOWN
# %% raises WorkerError %%ddp
for step in range(4):
    opt.param_groups[0]["lr"] = 0.01
    opt.zero_grad(), net(X).sum().backward(), opt.step()
    if step == 1 and nbddp.rank():
        break
nbddp.gather(step)
# %%
assert "don't match" in SHOWN
# %% %%ddp
assert torch.equal(*nbddp.gather(model[0].weight.detach()))
