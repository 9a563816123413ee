"""Replicas that come apart end the job with the cause and its line. Ranks that differ on purpose do not."""

# %%
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
data, model = TensorDataset(torch.randn(64, 4), torch.randn(64, 1)), nn.Linear(4, 1)
before = model.weight.clone()


def epoch(net, opt, batches=None):
    for x, y in batches or nbddp.loader(data, 4):
        opt.zero_grad(), (loss := F.mse_loss(net(x), y)).backward(), opt.step()
    return loss.item()


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.05)


def line_in(text, function):
    import inspect

    lines, first = inspect.getsourcelines(function)
    return f"line {first + next(at for at, line in enumerate(lines) if text in line)}"


def plateau(mean):
    net, opt = nbddp.prepare(model), sgd(model)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    for at in range(3):
        epoch(net, opt)
        schedule.step(mean(10 - at * (1 - 2 * nbddp.rank())))


def lowered_late():
    net, opt = nbddp.prepare(model), sgd(model)
    epoch(net, opt), epoch(net, opt)
    if nbddp.is_main():
        opt.param_groups[0]["lr"] /= 2
    epoch(net, opt, nbddp.loader(data, 4, limit=1))


# %% raises WorkerError
launch(plateau, float)
# %% raises WorkerError
assert "rates differ" in SHOWN and "nbddp.mean(loss)" in SHOWN and line_in("schedule.step", plateau) in SHOWN
assert torch.equal(model.weight, before) and not torch.equal(nbddp.last_run().weights["weight"], before)
launch(lowered_late, max_restarts=2)
# %% raises WorkerError
assert "0.025 on rank 0, and 0.05 on rank 1" in SHOWN and line_in("/= 2", lowered_late) in SHOWN and not NOTES
assert nbddp.last_run().status == "failed"


def one_rank_steps():
    net, opt = nbddp.prepare(model), sgd(model)
    net(torch.randn(4)).backward()
    if nbddp.is_main():
        opt.step()


launch(one_rank_steps)
# %% raises WorkerError
assert "different numbers of steps (1, 0)" in SHOWN
launch(lambda: epoch(model, sgd(model), DataLoader(data, 4, shuffle=True)))
# %% raises WorkerError
assert "never wrapped" in SHOWN and line_in("opt.step", epoch) in SHOWN


def all_save():
    own = nn.Linear(4, 1)
    epoch(own, sgd(own), DataLoader(data, 4)), torch.save(own.state_dict(), "best.pt")


launch(all_save)
# %%
assert "each wrote another model to" in SHOWN and line_in("torch.save", all_save) in SHOWN
# %% raises WorkerError %%ddp 2 --devices cpu
own = nn.Linear(4, 1)
epoch(own, sgd(own), DataLoader(data, 4, shuffle=True))
# %%
assert "never wrapped" in SHOWN and torch.equal(nbddp.last_run().weights["weight"], own.weight)
# %% %%ddp --independent
epoch(own, sgd(own), DataLoader(data, 4, shuffle=True))
# %% raises WorkerError %%ddp
lowered_late()
# %% %%ddp
assert torch.equal(*nbddp.gather(model.weight))  # the ranks go on, with rank 0's
plateau(nbddp.mean)
# %% %%ddp
fold = nn.Linear(4, 1)
epoch(fold, sgd(fold), DataLoader(TensorDataset(*data[nbddp.rank() :: 2]), 4))
# %%
assert not NOTES
# %% %ddp stop
# %%


def a_fold_for_each_rank():
    twin = copy.deepcopy(model)
    return epoch(twin, sgd(twin), DataLoader(TensorDataset(*data[nbddp.rank() :: 2]), 4))


def an_ensemble():
    own = nn.Linear(4, 1)
    epoch(own, sgd(own), DataLoader(data, 4))
    torch.save(own, f"member{nbddp.rank()}.pt")


def a_pipeline():
    stage, x = copy.deepcopy(model), torch.ones(4)
    opt = sgd(stage)
    for _ in range(2):
        dist.recv(x, 0) if nbddp.rank() else dist.send(torch.randn(4), 1)
        stage(x).backward(), opt.step()


def averaged_by_hand():
    for each in (own := nn.Linear(4, 1)).parameters():
        dist.broadcast(each.data, 0)
        each.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    epoch(own, sgd(own))


def one_of_the_notebooks_models_each():
    epoch(members[nbddp.rank()], sgd(members[nbddp.rank()]), DataLoader(data, 4))


members = [nn.Linear(4, 1), nn.Linear(4, 1)]


def rank_0_loads_the_best():
    best = copy.deepcopy(model.state_dict())
    epoch(nbddp.prepare(model), sgd(model))
    if nbddp.is_main():
        model.load_state_dict(best)


def local_sgd_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    net, groups = nbddp.prepare(model), [dist.new_group([rank]) for rank in range(2)]
    net.register_comm_hook(local.PostLocalSGDState(None, groups[nbddp.rank()], 2), local.post_localSGD_hook)
    epoch(net, sgd(model))
    return model.weight


def local_steps():
    with (net := nbddp.prepare(model)).no_sync():
        epoch(net, sgd(model))
    return model.weight


for job in a_fold_for_each_rank, an_ensemble, a_pipeline, rank_0_loads_the_best, averaged_by_hand:
    launch(job)
launch(one_of_the_notebooks_models_each, in_place=False)
for job in local_sgd_hook, local_steps:
    assert not torch.equal(*launch(job).rank_values)
launch(lambda: epoch(model, sgd(model)), independent=True)
launch(lambda: epoch(model, sgd(model)), env={"NBDDP_DRIFT_CHECK": 0})
# %%
assert not NOTES, NOTES
launch(lambda: epoch(model, sgd(model), DataLoader(data, 4)))
# %%
(note,) = NOTES
assert "repeated the very same training" in note
launch(lambda: epoch(nbddp.prepare(model), sgd(model), [data[:4]] * 8))
# %%
(note,) = NOTES
assert "same inputs" in note and "gain nothing" in note
