"""What a loop has beside a sharded model is averaged, its wrapper stays one, and `torch.save` of a part is refused."""

# %%
import contextlib

X, Y = torch.randn(24, 4).double(), torch.randn(24, 2).double()
plain = nn.Sequential(*[nn.Linear(4, 4) for _ in range(2)]).double()
head, scale = nn.Linear(4, 2).double(), nn.Parameter(torch.ones(2).double())
# foreach is a GPU's default.
opts = [torch.optim.Adam([*plain.parameters(), scale], 0.05, foreach=True), torch.optim.SGD(head.parameters(), 0.05)]
alone = copy.deepcopy((plain, head, scale, opts))


def train(net, head, scale, opts):
    norms = []
    for x, y in nbddp.loader(torch.utils.data.TensorDataset(X, Y), 8 // nbddp.world_size()):
        with getattr(net, "no_sync", contextlib.nullcontext)():  # as in the last short window of accumulation
            F.mse_loss(head(net(x)) * scale, y).backward()
        norms.append(f"{nn.utils.clip_grad_norm_([*net.parameters(), scale], 0.1):.6f}")
        for each in opts:
            each.step(), each.zero_grad()
    return norms


# %% %%ddp 2 --devices cpu
net = nbddp.prepare(plain, shard=True)
train(net, head, scale, opts)
torch.save(net.state_dict(), f"part-{nbddp.rank()}.pt")
# %% raises RuntimeError %%ddp
torch.save({"model": net.state_dict()}, "all.pt")
# %% raises RuntimeError %%ddp
if nbddp.is_main():
    torch.save(net.state_dict(), "all.pt")
# %%
assert "nbddp.save_weights" in SHOWN and not os.path.exists("all.pt") and os.path.exists("part-1.pt")
# %% %%ddp
train(net, head, scale, opts)
# %%
launch(lambda: train(net, head, scale, opts))
run = launch(lambda: (nbddp.prepare(plain, shard=True), train(plain, head, scale, opts))[1])
assert not plain._forward_hooks and not plain._forward_pre_hooks
assert [train(*alone) for _ in range(4)][-1] == run.value
assert_close((plain.state_dict(), head.state_dict(), scale), (alone[0].state_dict(), alone[1].state_dict(), alone[2]))

normed = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).double()


def with_a_plateau(is_shared):
    net, opt = nbddp.prepare(normed.train(), shard=True), torch.optim.SGD(normed.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    for step, x in enumerate(nbddp.loader(X, 3)):
        normed(x).square().mean().backward(), opt.step(), opt.zero_grad()
        plateau.step(-step if is_shared or nbddp.rank() else step)
    with torch.no_grad():
        return net.eval()(X)


assert_close(launch(with_a_plateau, True).rank_values, [normed(X)] * 2)
with pytest.raises(nbddp.WorkerError, match="(?s)shards of one model differently.*ReduceLROnPlateau"):
    launch(with_a_plateau, False)


def with_a_plain_loader(shuffle, penalty=lambda: 0):
    net, opt = nbddp.prepare(plain, shard=True), torch.optim.SGD(plain.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(X, 8, shuffle=shuffle):
        (net(x).square().mean() + penalty()).backward(), opt.step(), opt.zero_grad()


with pytest.raises(nbddp.WorkerError, match="Every rank trains on the same whole dataset"):
    launch(with_a_plain_loader, True, seed=0)
launch(with_a_plain_loader, False)
# %% raises RuntimeError
assert "All ranks give the sharded model the same batches" in str(NOTES)
launch(with_a_plain_loader, False, lambda: sum(each.square().sum() for each in plain.parameters()))
# %%
assert "register_fsdp_forward_method" in SHOWN and "weight_decay" in SHOWN
