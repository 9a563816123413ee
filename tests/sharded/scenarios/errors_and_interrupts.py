"""After an error on one rank or an interrupt, a sharded model trains on, with its optimizer and its scheduler."""

# %%
import signal

from torch.optim.lr_scheduler import ExponentialLR

model, kernel = new_lm(), os.getpid()
twin_sched = ExponentialLR(twin_opt, 0.5)


def scheduled(net, opt, sched, count=1):
    for _ in range(count):
        steps(net, opt), sched.step()


def fail(*_):
    if nbddp.rank() == 1:
        raise KeyError("a typo")


# %% raises KeyError %%ddp 4
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
net = nbddp.prepare(model, shard=True, mesh=mesh)
opt = adam(net)
sched = ExponentialLR(opt, 0.5)
scheduled(net, opt, sched)
loss_of(net).backward()
fail()  # the others make this step
opt.step(), opt.zero_grad(), sched.step()
scheduled(net, opt, sched)

# %%
assert NOTES == [], NOTES
scheduled(twin, twin_opt, twin_sched, 2)
check(model, twin)

# %% raises KeyError %%ddp
scheduled(net, opt, sched)
with model.blocks[1].register_full_backward_hook(fail):
    scheduled(net, opt, sched)

# %% raises KeyError %%ddp
with model.blocks[1].register_forward_pre_hook(fail):
    scheduled(net, opt, sched)

# %% raises Interrupted %%ddp
scheduled(net, opt, sched)
if nbddp.is_main():
    os.kill(kernel, signal.SIGINT)
dist.all_reduce(torch.ones(1), group=mesh.get_group("shards"))
dist.recv(torch.ones(1), (nbddp.rank() + 1) % 4) if nbddp.rank() else time.sleep(600)

# %% %%ddp
scheduled(net, opt, sched)
dist.destroy_process_group()

# %% %%ddp
scheduled(net, opt, sched)

# %%
scheduled(twin, twin_opt, twin_sched, 4)
check(model, twin), check(opt, twin_opt)

# %% %ddp stop
# %%
model = new_lm()
steps(untrained, adam(untrained), 2)


def failing():
    net = nbddp.prepare(model, shard=True)
    steps(net, adam(net), 2)
    dist.barrier(), fail(), loss_of(net)


with pytest.raises(KeyError):
    launch(failing)
check(nbddp.last_run().weights, untrained), check(model, new_lm())
