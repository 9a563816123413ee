"""However the loop reaches a prepared model and what lies beside it, it trains as one process does."""

# %%
import contextlib

from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
X, Y = torch.randn(40, 4, dtype=torch.float64), torch.randn(40, 2, dtype=torch.float64)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def loss(self, x, y):
        return F.mse_loss(self(x), y)


class Things(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.critic, self.scale = Model(), nn.Linear(2, 2), nn.Parameter(torch.ones(()))


def optimizers(things, groups):
    return [torch.optim.Adam(each, 0.05) for each in groups(things)]


def loop(things, backward, groups, accumulate=1, opts=None, **options):
    net = nbddp.prepare(things.model, **options)
    opts = opts or optimizers(things, groups)
    batches = nbddp.loader(torch.utils.data.TensorDataset(X, Y), 8 // nbddp.world_size())
    for _ in range(2):
        for at, (x, y) in enumerate(batches, 1):
            with net.no_sync() if at % accumulate else contextlib.nullcontext():
                backward(things, net, x, y)
            if at % accumulate == 0 or at == len(batches):
                nn.utils.clip_grad_norm_([each for opt in opts for each in opt.param_groups[0]["params"]], 0.3)
                for opt in opts:
                    opt.step(), opt.zero_grad()
    return things.state_dict()


def contrastive(things, net, x, y):
    both = nbddp.gather({"a": net(x), "b": net(x + 1), "y": y}, cat=True)
    F.cross_entropy(both["a"] @ both["b"].T * things.scale, torch.arange(len(both["y"]))).backward()


def saliency_on_rank_0(things, net, x, y):
    if nbddp.is_main():
        things.model(x.clone().requires_grad_()).sum().backward(), things.model.zero_grad()
    F.mse_loss(net(x), y).backward()


def twice(things, net, x, y):
    first, second = F.mse_loss(net(x), y), net(x * 2).mean()
    first.backward(), second.backward()


def unfreezing(things, net, x, y):
    F.mse_loss(net(x), y).backward()
    things.model.requires_grad_()


def temperature_by_itself(things, net, x, y):
    (loss := F.mse_loss(net(x), y)).backward()
    (things.scale * loss.detach()).backward()


own = lambda things: [things.model.parameters()]  # noqa: E731
together = lambda things: [things.parameters()]  # noqa: E731
apart = lambda things: [things.model.parameters(), things.critic.parameters(), [things.scale]]  # noqa: E731
beside = lambda things, net, x, y: F.mse_loss(things.critic(net(x)) * things.scale, y).backward()  # noqa: E731
bare_beside = lambda things, _, x, y: beside(things, things.model, x, y)  # noqa: E731
WAYS = {
    "the bare model": (lambda things, _, x, y: F.mse_loss(things.model(x), y).backward(), own),
    "a method": (lambda _, net, x, y: net.loss(x, y).backward(), own),
    "one part": (lambda _, net, x, y: net.head(x).square().mean().backward(), own),
    "checkpointed": (
        lambda _, net, x, y: checkpoint(net.head, net.body(x), use_reentrant=True).square().mean().backward(),
        own,
    ),
    "two backward passes": (twice, own),
    "a look on one rank": (saliency_on_rank_0, own),
    "beside, one optimizer": (beside, together),
    "beside, their own optimizers": (beside, apart),
    "beside the bare model": (bare_beside, apart),
    "a backward pass of its own": (temperature_by_itself, apart),
    "a short last window": (beside, together, 3),
    "only a short window": (beside, apart, 7),
    "a short window, bare": (bare_beside, together, 4),
    "gathered features": (contrastive, together),
    "a mean over the ranks": (lambda _, net, x, y: nbddp.mean(net(x).mean(0)).square().sum().backward(), own),
    "unfreezing": (unfreezing, own),
}
things = Things().double()


def every_way(**options):
    found = {}
    for name, way in WAYS.items():
        twin = copy.deepcopy(things)
        twin.model.body.requires_grad_(name != "unfreezing")
        found[name] = {key: value.cpu() for key, value in loop(twin, *way, **options).items()}
    return found


wanted = every_way()
for options in {}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}:
    for got in launch(lambda options=options: every_way(**options)).rank_values:
        assert_close(got, wanted)


def made_on_the_ranks():
    return loop(Things().double(), beside, together), loop(Things().double(), beside, apart)


assert_close(*launch(made_on_the_ranks).rank_values, rtol=0, atol=0)
# %% %%ddp 2 --devices cpu
first = loop(things, beside, apart)
# %% %%ddp
assert_close(*nbddp.gather(loop(things, bare_beside, apart)), rtol=0, atol=0)
# %%
assert not any("Differ" in each and "things" in each for each in SHOWN.splitlines())

# Optimizers that the notebook has made and tried, through a launch and two cells.
mine, alone = ([copy.deepcopy(things) for _ in range(2)] for _ in range(2))
my_opts, opts_alone = (list(map(optimizers, each, (together, apart))) for each in (mine, alone))


def go_on(twins, opts):
    for twin, own in zip(twins, opts, strict=True):
        loop(twin, beside, None, opts=own)


go_on(mine, my_opts), launch(lambda: go_on(mine, my_opts))
# %% %%ddp
go_on(mine, my_opts)
# %% %%ddp
go_on(mine, my_opts)
# %%
for _ in range(4):
    go_on(alone, opts_alone)
assert_close([each.state_dict() for each in mine], [each.state_dict() for each in alone])


def plain_ddp_with_a_short_window():
    twin = copy.deepcopy(things.model)
    net, opt = DDP(twin) if dist.is_initialized() else nbddp.prepare(twin), torch.optim.SGD(twin.parameters(), 0.1)
    for at, (x, y) in enumerate(nbddp.loader(torch.utils.data.TensorDataset(X, Y), 8 // nbddp.world_size()), 1):
        net.require_backward_grad_sync = at % 3 == 0
        F.mse_loss(net(x), y).backward()
        if at in (3, 5):
            opt.step(), opt.zero_grad()
    return twin.state_dict()


assert_close(launch(plain_ddp_with_a_short_window).rank_values, [plain_ddp_with_a_short_window()] * 2)


def loose_with_optimizers_of_their_own():
    twin, factor = copy.deepcopy(things.model), torch.ones(1, dtype=torch.float64, requires_grad=True)
    net, centres = nbddp.prepare(twin), nn.Parameter(torch.ones(30, 2, dtype=torch.float64))
    opts = [torch.optim.SGD(each, 0.1) for each in (twin.parameters(), [factor], [centres])]
    for x in nbddp.loader(X, 8 // nbddp.world_size()):
        (net(x)[:, None] * factor - centres).square().mean().backward()
        for opt in opts:
            opt.step(), opt.zero_grad()
    return twin.state_dict(), factor.data, centres.data


assert_close(launch(loose_with_optimizers_of_their_own).rank_values, [loose_with_optimizers_of_their_own()] * 2)


def an_input_of_each_rank():
    net, opt = nbddp.prepare(things.model), torch.optim.SGD(things.model.parameters(), 0.1)
    noise = nn.Parameter(torch.zeros(20, 4, dtype=torch.float64))
    torch.optim.SGD([noise], 0.1)
    net(X[nbddp.rank() :: 2] + noise).square().sum().backward(), opt.step()
    return noise.grad


assert not torch.equal(*launch(an_input_of_each_rank).rank_values)
