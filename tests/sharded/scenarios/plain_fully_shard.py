"""Code that calls `fully_shard` itself, as it would under torchrun."""

# %%
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

model = new_lm()


def shard(model):
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


# %% %%ddp 2
steps(shard(model), sgd(model))

# %% %%ddp
steps(shard(model), sgd(model))

# %%
steps(twin, sgd(twin), 2)
check(model, twin)
model.blocks.append(copy.deepcopy(twin.blocks[0])), twin.blocks.append(copy.deepcopy(twin.blocks[0]))
steps(twin, sgd(twin))

# %% %%ddp
steps(shard(model), sgd(model))

# %%
assert len(NOTES) == 1 and "Call fully_shard on it again" in NOTES[0], NOTES
check(model, twin)

# %% %ddp stop
# %%
initial = nn.Sequential(*copy.deepcopy(untrained.blocks))
rows = torch.randn(4, 8).double()


def fit(model, rows):
    opt = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):  # of which a busy machine may spoil many for run.speed
        model(rows).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step(), opt.zero_grad()


def main():
    dist.init_process_group(dist.get_default_backend_for_device(nbddp.device()))
    with torch.device("meta"):
        model = nn.Sequential(Block(8), Block(8), Block(8)).double()
    for module in (*model, model):
        fully_shard(module)
    model[0].set_modules_to_forward_prefetch([model[1]])
    blanks = model.state_dict()
    shards = {
        key: nn.Parameter(distribute_tensor(each, blanks[key].device_mesh, blanks[key].placements))
        for key, each in initial.state_dict().items()
    }
    model.load_state_dict(shards, assign=True)
    fit(model, rows.to(nbddp.device()))
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    dist.destroy_process_group()
    return whole


run = nbddp.notebook_launch(main, nprocs=2)
fit(initial, rows)
check(run.value, initial), check(run.weights, initial)
assert run.speed.bottleneck is not None and run.speed.shares[0]["communication"] > 0, run.speed
