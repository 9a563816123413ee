"""Other ways to come by a sharded model, and other things to do with one."""

# %%
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

write_weights(twin, "base.safetensors")
model = new_lm()
model.blocks[1] = checkpoint_wrapper(model.blocks[1])
net = nbddp.prepare(model, shard=True)
opt = adam(net)
launch(lambda: steps(net, opt))
steps(twin, twin_opt)
check(model, twin)
model = new_lm(meta=True)
model.blocks[1] = checkpoint_wrapper(model.blocks[1])

# %% %%ddp 2 --keep model
model = nbddp.prepare(model, shard=True, weights="base.safetensors")
steps(model, opt := adam(model))
with torch.no_grad():  # rank 1 has a batch less
    logits = nbddp.gather(torch.cat([model(x) for x in nbddp.loader(TOKENS[:5], 2)]), cat=True)
assert all(hasattr(each, "to_local") for each in model.parameters())

# %%
import gc
import weakref

gc.disable()

# %% %%ddp
opt.zero_grad()

# %%
dropped = weakref.ref(nbddp.last_run()._job)

# %% %%ddp
opt.zero_grad()

# %%
is_gone = dropped() is None  # a placeholder in a cell must not keep that cell's weights until the next collection
gc.enable()
assert is_gone

# %% %ddp stop
# %%
assert_close(logits, twin(TOKENS[:5]))
check(nbddp.prepare(model), twin)
model = new_lm(300, 3, meta=True).requires_grad_(False)
model.blocks[1].up.bias.requires_grad_()
write_weights(twin := new_lm(300, 3), "wide.safetensors")


def trial(count):
    net = nbddp.prepare(model, shard=True, weights="wide.safetensors")
    steps(net, opt := adam(net), count)
    nbddp.save({"model": net, "opt": opt}, score=0, mode="min")


runs = nbddp.sweep(trial, {"count": [1, 2]}, run_dir="sweep", devices="cpu", nprocs=2)
size = sum(os.path.getsize(os.path.join(folder, name)) for folder, _, names in os.walk("sweep") for name in names)
assert size < 1.15 * sum(each.nbytes for each in twin.parameters()), size
twin.requires_grad_(False).blocks[1].up.bias.requires_grad_()
steps(twin, adam(twin), 2)
check(runs[1].weights, twin), check(runs[1].checkpoints.load()["model"], twin)
