"""Cells in turn, errors, stops, the helpers, checkpoints and sweeps work under auto."""

# %%
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Sequential):
    def forward(self, x):
        return (out := super().forward(x)), out.repeat(1, 900)


def start():
    torch.manual_seed(0)
    model = Net(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)).double()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def epoch(model, opt, batches=None):
    for x, y in batches or DataLoader(data, 8, shuffle=True):
        out, wide = model(x)
        opt.zero_grad(), (loss := F.mse_loss(out, y)).backward(), opt.step()
        nbddp.log(loss=loss)
    return wide


def halve(opt):
    opt.param_groups[0]["lr"] /= 2


data = TensorDataset(torch.randn(40, 4).double(), torch.randn(40, 1).double())
alone, alone_opt = start()
epoch(alone, alone_opt), halve(alone_opt), epoch(alone, alone_opt), epoch(alone, alone_opt)
wanted = epoch(alone, alone_opt).detach(), torch.rand(())
model, opt = start()
# %% %%ddp 2 --auto --devices cpu
epoch(model, opt)
# %%
halve(opt)
launch(lambda: (epoch(model, opt), None)[1], nprocs=3, auto=True)
# %% raises ZeroDivisionError %%ddp --auto
unread = epoch(model, opt)
1 / 0
# %% %%ddp --auto
wide = epoch(model, opt)
# %%
assert type(wide) is torch.Tensor and len(nbddp.last_run().metrics["loss"]) == 5
assert_close((wide, torch.rand(())), wanted, rtol=1e-8, atol=1e-9)
assert_close(model.state_dict(), alone.state_dict(), rtol=1e-8, atol=1e-9)
# %% %%ddp
assert len(set(nbddp.gather(torch.rand(()).item()))) == 2 and dist.is_initialized()
# %% %ddp stop
# %%


def with_helpers(dies_at=None):
    model, opt = start()
    net, batches = nbddp.prepare(model), nbddp.loader(data, 8, shuffle=True)
    for number in range(nbddp.restore({"net": net, "opt": opt, "epoch": 0})["epoch"], 4):
        assert number != dies_at
        with nbddp.main_first():
            epoch(net, opt, batches)
        nbddp.save({"net": net, "opt": opt, "epoch": number + 1})
    with torch.no_grad():
        return nbddp.gather(torch.cat([net(x)[0] for x, _ in nbddp.loader(data, 7)]), cat=True)


on_one = launch(with_helpers, nprocs=1, seed=1, run_dir="one").value
with pytest.raises(AssertionError):
    launch(with_helpers, 2, auto=True, run_dir="two")
assert_close(launch(with_helpers, nprocs=3, auto=True, run_dir="two", resume=True).rank_values, [on_one] * 3)
runs = nbddp.sweep(with_helpers, {"dies_at": [9]}, nprocs=2, devices="cpu", auto=True)
assert_close([runs[0].value, launch(with_helpers, auto=True, detach=True).wait().value], [on_one] * 2)


def until_stopped():
    while True:
        epoch(model, opt)


before = copy.deepcopy(model.state_dict())
run = launch(until_stopped, auto=True, background=True)
while run.speed.split is None:
    with pytest.raises(TimeoutError):
        run.wait(0.1)
assert 0 < run.speed.split <= 1 and "of a step is split" in repr(run.speed)
assert run.stop().status == "stopped" and not torch.equal(before["0.weight"], model[0].weight)


def with_dropout():
    layers = nn.Sequential(nn.Linear(2, 64), nn.Dropout(0.5))
    masks = [tuple(row) for _ in range(2) for row in (layers(torch.randn(4, 2)) == 0).tolist()]
    return len(set(masks)), torch.rand(()).item()


ours, theirs = launch(with_dropout, auto=True).rank_values
assert ours == theirs and ours[0] == 8
# %%
assert not any("runs whole" in each for each in NOTES), NOTES
