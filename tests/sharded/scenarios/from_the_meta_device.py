"""A model on the meta device stays on the ranks, and its training goes on wherever they go."""

# %%
write_weights(twin, "base.safetensors")
model = new_lm(meta=True)
steps(twin, twin_opt, 2)

# %% %%ddp 2 --devices cpu
net = nbddp.prepare(model, shard=True, weights="base.safetensors")
opt = adam(net)
steps(net, opt, 2)

# %%
assert "model is on the meta device here" in SHOWN and all(each.is_meta for each in model.parameters()), SHOWN
assert not [name for name in os.listdir() if name.startswith(".nbddp")]
first, after_two = nbddp.last_run(), copy.deepcopy(twin.state_dict())
check(first.weights, twin)
steps(twin, twin_opt, 2)

# %% %%ddp
steps(net, opt)

# %%
unread = nbddp.last_run()

# %% %%ddp
steps(net, opt)
nbddp.save_weights(net, "tuned", max_file_size=1000)

# %%
check(first.weights, after_two)
with pytest.raises(RuntimeError, match="whose weights are sharded"):
    launch(lambda: model)
with pytest.raises(RuntimeError, match="have since trained on"):
    unread.weights
assert len(os.listdir("tuned")) > 3
check(nbddp.prepare(new_lm(meta=True), weights="tuned"), twin)
steps(twin, twin_opt)

# %% %%ddp 3 --devices cpu
steps(nbddp.prepare(model, shard=True), opt)

# %% %ddp stop
# %%
assert "older" not in SHOWN and "Lost" not in SHOWN, SHOWN
with pytest.raises(RuntimeError, match=r"until `nbddp.prepare\(model, shard=True\)` reads them"):
    launch(lambda: next(model.parameters()).sum().item())
steps(twin, twin_opt)
run = launch(lambda: steps(nbddp.prepare(model, shard=True), opt), background=True).wait()
check(run.weights, twin)
run.load_into(model=(loaded := new_lm()), opt=(loaded_opt := adam(loaded)))
check(loaded, twin), check(loaded_opt, twin_opt)
nbddp.save_weights(model, "tuned")
assert sorted(os.listdir("tuned")) == ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]
check(nbddp.prepare(new_lm(meta=True), weights="tuned"), twin)
steps(twin, twin_opt, 2)

# %% %%ddp 2 --devices cpu
net = nbddp.prepare(model, shard=True)
steps(net, opt)

# %% %ddp pull model
# %% %%ddp
steps(net, opt)

# %%
check(model, twin), check(opt, twin_opt)
assert model.head.weight is model.embed.weight is opt.param_groups[0]["params"][0]
del first, unread, run

# %% %ddp stop
# %%
import gc

launch(int), gc.collect()
assert not [name for name in os.listdir() if name.startswith(".nbddp")]
