"""A model that the notebook has comes back from its shards, and what the notebook changes reaches them."""

# %%
model = new_lm()
opt, weight = adam(model), model.blocks[0].up.weight
steps(model, opt), steps(twin, twin_opt, 3)

# %% %%ddp 2
net = nbddp.prepare(model, shard=True)
assert [hasattr(each, "unshard") for each in (model, *model.blocks, model.embed)] == [True] * 4 + [False]
assert model.head.weight is model.embed.weight and net.embed.weight.to_local().shape[0] == 6 - nbddp.rank()
steps(net, opt)
assert weight.full_tensor().equal(model.blocks[0].up.weight.full_tensor())
with net.no_sync():
    (loss_of(net) / 2).backward()
(loss_of(net) / 2).backward()
opt.step(), opt.zero_grad()

# %%
assert NOTES == [] and "Differ" not in SHOWN, SHOWN
assert type(model) is LM and model.blocks[0].up.weight is weight and model.head.weight is model.embed.weight
check(model, twin), check(opt, twin_opt), check(nbddp.last_run().weights, twin)
assert_close(model(TOKENS), twin(TOKENS))
for each in (model, twin):
    each.blocks[1].down.weight.data.mul_(0.5)
    each.blocks[2].requires_grad_(False)
steps(twin, twin_opt)

# %% %%ddp
assert nbddp.prepare(model, shard=True) is net
steps(net, opt)

# %%
check(model, twin)
model.blocks[0], twin.blocks[0] = copy.deepcopy(untrained.blocks[0]), copy.deepcopy(untrained.blocks[0])
steps(twin, twin_opt), twin.zero_grad()
newer = adam(twin)
steps(twin, newer, 2)

# %% %%ddp --keep model,opt
steps(net, opt), net.zero_grad()
own = adam(net)
steps(net, own, 2)

# %%
assert "Stay on the ranks" in SHOWN
check(model, twin), check(own, newer)

# %% %ddp stop
# %%
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy


def offloaded():
    policies = {"mp_policy": MixedPrecisionPolicy(torch.float32), "offload_policy": CPUOffloadPolicy(pin_memory=False)}
    net = nbddp.prepare(model, shard=[Block], **policies)
    assert loss_of(net).dtype == torch.float32 and all(each.is_cpu for each in net.blocks.parameters())
    steps(net, own, 1)
    nbddp.save_weights(net, "offloaded")
    return net


run = nbddp.notebook_launch(offloaded, nprocs=2)
steps(twin, newer)
assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-4)
assert run.value is model
check(run.rank_values[1], model), check(nbddp.prepare(new_lm(meta=True), weights="offloaded"), model)
