"""A sweep keeps a frozen base once, and a sharded model can be looked at while it trains in a detached run."""

# %%
import pathlib
import shutil

model = new_lm(300, 3).requires_grad_(False)
model.blocks[1].up.bias.requires_grad_()
P = sum(each.nbytes for each in model.parameters())


def trial(count):
    net = nbddp.prepare(model)
    state = {"model": net, "opt": (opt := adam(net))}
    assert nbddp._transfer.memory.pages.untouched((base := model.blocks[0].up.weight).data_ptr(), base.nbytes)
    nbddp.restore(state)
    for step in range(count):
        steps(net, opt)
        nbddp.save(state, score=-step, mode="min")


def on_disk(folder):
    return sum(path.stat().st_size for path in pathlib.Path(folder).rglob("*") if path.is_file()) / P


nbddp.sweep(trial, {"count": [1, 2]}, run_dir="sweep", devices="cpu")
assert 1 < on_disk("sweep") < 1.1, on_disk("sweep")
shutil.move("sweep", "moved")
twin = copy.deepcopy(model)
twin_opt = adam(twin)
for run in sorted(nbddp.list_runs("moved"), key=lambda run: run.params["count"]):
    steps(twin, twin_opt)
    check(run.weights, twin), check(run.checkpoints.load("best")["model"], twin)

shutil.copytree(run.run_dir, "alone")
with pytest.raises(FileNotFoundError, match="copy the sweep's whole folder"):
    nbddp.load_run("alone").weights
launch(trial, 0, run_dir="own", resume=run.run_dir, nprocs=1, in_place=False)
model.scale.add_(1), model.embed.weight.add_(1), model.blocks[0].up.weight.add_(1)
nbddp.sweep(trial, {"count": [1]}, run_dir="moved", devices="cpu", overwrite=True)
assert on_disk("moved") < 1.1, on_disk("moved")
check(nbddp.load_run("own").weights, twin)

# %%
pair = [model, copy.deepcopy(model)]
pair[1].blocks[2].up.weight.add_(1)
picked = launch(lambda: nbddp.prepare(pair[nbddp.rank()]).blocks[2].up.weight.sum(), in_place=False).rank_values
assert picked[0] == picked[1] == model.blocks[2].up.weight.sum()

# %%
model = new_lm(meta=True)
write_weights(untrained, "base.safetensors")


def counting():
    net = nbddp.prepare(model, shard=True, weights="base.safetensors")
    opt = torch.optim.SGD(net.parameters(), 1.0)
    for _ in nbddp.loader(range(10**6), 1):
        (loss_of(net) * 0).backward()
        for each in net.parameters():
            each.grad.fill_(-1)
        opt.step(), opt.zero_grad()


def steps_in(state):
    (count,) = torch.cat([(state[key] - each).flatten() for key, each in untrained.named_parameters()]).round().unique()
    return count


run = launch(counting, detach=True, run_dir="detached")
while run.speed.bottleneck is None and run.status == "running":
    time.sleep(0.05)
seen = [steps_in(run.peek()) for _ in range(3)]
assert (
    10 <= seen[0] <= seen[1] <= seen[2] <= steps_in(run.stop().weights) == steps_in(nbddp.load_run("detached").weights)
)
