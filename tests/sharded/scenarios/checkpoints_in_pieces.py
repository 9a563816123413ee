"""Each rank saves its shard of a large model. A resume is exact, and works on another number of ranks."""

# %%
import pathlib
import shutil

import torch.distributed.checkpoint as dcp

SIZES = 600, 2  # with AdamW's state, over 32 MiB
twin = new_lm(*SIZES)
write_weights(twin, "base.safetensors")


def job(until, model):
    net = nbddp.prepare(model, shard=True, weights="base.safetensors")
    state = {"model": net, "opt": (opt := adam(net)), "step": 0}
    for step in range(nbddp.restore(state)["step"], until):
        steps(net, opt)
        nbddp.save({**state, "step": step + 1}, score=abs(step - 1), mode="min")


def go(until, folder, **options):
    return launch(job, until, new_lm(*SIZES, meta=True), run_dir=folder, **options)


def pieces(folder):
    return sorted(pathlib.Path(folder, "checkpoints").glob("shards-*"))


steps(twin, twin_opt := adam(twin), 2)
run = go(3, "first")
best = run.checkpoints.load("best")
assert best["step"] == 2 and torch.load(run.checkpoints.last)["step"] == 3 and len(pieces("first")) == 2
check(best["model"], twin), check(best["opt"], twin_opt)
with pytest.raises(TypeError, match="dict-like"):
    twin.load_state_dict(torch.load(run.checkpoints.last)["model"], strict=False)

resumed = go(3, "again", resume=run.checkpoints.best)
assert all(each.equal(run.weights[key]) for key, each in resumed.weights.items())
shutil.rmtree("first")
check(best["model"], twin)

# %%
steps(twin, twin_opt, 2)
run = go(4, "again", resume=True, nprocs=3)
check(run.weights, twin), check(nbddp.load_run("again").weights, twin)
check(nbddp.prepare(new_lm(*SIZES, meta=True), weights="again"), twin)
last = max(pieces("again"), key=os.path.getmtime)
assert len(list(last.glob("*.distcp"))) == 3
dcp.load({"model": (state := new_lm(*SIZES).state_dict())}, checkpoint_id=last, no_dist=True)
check(state, twin)

with open(next(last.glob("__2_*.distcp")), "r+b") as file:
    file.seek(5000), file.write(b"spoilt")
with pytest.raises(ValueError, match=r"last.pt is truncated or damaged \(a checksum in shards-"):
    go(5, "again", resume=True)
with pytest.raises(ValueError, match="is damaged"):
    dict(nbddp.load_run("again").weights)
go(0, "again", overwrite=True)
assert pieces("again") == []
