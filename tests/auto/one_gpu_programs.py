"""One-GPU programs, each with the reason why it must run whole, or None if its model must be split."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(why_whole=None):
    def register(function):
        PROGRAMS[function.__name__] = function, why_whole
        return function

    return register


def model_of(name, forward, **parts):
    """A model whose class has this name, by which a note is known to be about it."""
    model = type(name, (nn.Module,), {"forward": forward})()
    for key, part in parts.items():
        setattr(model, key, part)
    return model


def fit(model, loss_of, sizes=(7, 8, 2, 7), extra=()):
    """The batches are uneven, and one has fewer rows than three ranks."""
    opt, losses = torch.optim.SGD([*model.parameters(), *extra], 0.05, momentum=0.9), []
    for rows in sizes:
        loss = loss_of(torch.randn(rows, 4))
        opt.zero_grad(), loss.backward(), nn.utils.clip_grad_norm_(model.parameters(), 2), opt.step()
        losses.append(loss.item())
    return losses, model.state_dict(), [each.detach() for each in extra]


def mlp(outputs=3, *more):
    return nn.Sequential(nn.Linear(4, 6), *more, nn.Tanh(), nn.Linear(6, outputs))


def coupled(name, combine):
    """Its last layer begins at zero, which must hide nothing."""
    model = model_of(name, lambda self, x: self.head(combine(self.body(x))), body=mlp(), head=nn.Linear(3, 2))
    nn.init.zeros_(model.head.weight)
    return fit(model, lambda x: (model(x) - x[:, :2]).square().mean())


@program()
def contrastive_with_batch_norm():
    model, scale = mlp(3, nn.BatchNorm1d(6, momentum=None)), nn.Parameter(torch.ones(()))
    return fit(model, lambda x: F.cross_entropy(model(x) @ model(x + 1).T * scale, torch.arange(len(x))), extra=[scale])


@program()
def gradient_penalty_through_batch_norm():
    model = mlp(1, nn.BatchNorm1d(6))

    def loss_of(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return fit(model, loss_of, (7, 8, 7))


@program()
def meta_learning():
    model = mlp()

    def loss_of(x):
        slopes = torch.autograd.grad(model(x).square().mean(), model.parameters(), create_graph=True)
        return sum((each - slope).square().sum() for each, slope in zip(model.parameters(), slopes, strict=True))

    return fit(model, loss_of)


@program()
def losses_inside():
    def forward(self, batch, weight):
        out, y = self.body(batch["x"]), batch["y"][0]
        loss = F.cross_entropy(out, y, weight, ignore_index=0, label_smoothing=0.1)
        loss = loss + F.nll_loss(out, y, reduction="sum") + self.criterion(out, batch["x"][:, :3])
        return {"loss": loss + F.kl_div(out, out.softmax(1), reduction="batchmean"), "more": [out, None, (out.T,)]}

    model = model_of("Losses", forward, body=mlp(), criterion=nn.SmoothL1Loss())

    def loss_of(x):
        out = model({"x": x, "y": (torch.arange(len(x)) * 5 // len(x) % 3,)}, weight=torch.tensor([1.0, 2, 3]))
        return out["loss"] + (out["more"][2][0] @ x).mean()

    return fit(model, loss_of, (7, 3, 8))  # with three rows, the classes' weights have as many by chance


@program()
def an_argument_from_another_model():
    both = nn.ModuleList([model_of("Matcher", lambda self, x, keys: self.body(x) @ keys.T, body=mlp()), mlp()])
    return fit(both, lambda x: both[0](x, both[1](torch.randn(7, 4))).logsumexp(1).mean())


@program()
def recurrent_by_batch():
    model = nn.LSTM(2, 3, 2, batch_first=True)
    return fit(model, lambda x: (lambda out, state: out.mean() + (state[0][1].T @ x).sum())(*model(x.view(-1, 2, 2))))


@program()
def large_outputs_that_are_read_late():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    model = model_of("Wide", lambda self, x: [self.body(x) * each for each in (1, 2, 3)], body=mlp(900))
    return fit(model, lambda x: (lambda a, b, _: a[1:].mean() + Double.apply(b).square().mean() / len(b))(*model(x)))


@program()
def checkpoints_inside_and_outside():
    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) + checkpoint(self.body, x * 2, use_reentrant=True)

    both = nn.ModuleList([model_of("Thrifty", forward, body=mlp(4, nn.BatchNorm1d(6))), mlp(4, nn.BatchNorm1d(6))])

    def loss_of(x):
        x = checkpoint(both[1], both[0](x.requires_grad_()), use_reentrant=True)
        return checkpoint(both[1], x, use_reentrant=False)[:, 0].cumsum(0).square().mean()

    return fit(both, loss_of, (7, 8, 7))


@program()
def teacher_average_and_accumulation():
    model, teacher = mlp(), mlp().requires_grad_(False)
    average, opt = torch.optim.swa_utils.AveragedModel(model), torch.optim.Adam(model.parameters(), 0.01)
    for step in range(7):
        x = torch.randn(6, 4)
        F.mse_loss(model(x), teacher(x)).backward()
        if step % 2:
            opt.step(), opt.zero_grad(), average.update_parameters(model)
    with torch.inference_mode():
        return average(x), copy.deepcopy(model)(x), model[0].weight.grad


@program()
def spectral_norm_and_a_counter():
    def forward(self, x):
        self.calls += 1
        return self.body(x) * self.calls

    model = model_of("Counting", forward, body=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), calls=0)
    return fit(model, lambda x: model(x).square().mean()), model.calls


@program()
def sparse_gradients():
    model = nn.Embedding(9, 3, sparse=True)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        opt.zero_grad(), model(torch.randint(9, (7, 2))).square().mean().backward(), opt.step()
    return model.state_dict()


@program("over all rows")
def centring_weakly():
    return coupled("centring_weakly", lambda x: x - 1e-12 * x.mean(0))


@program("other results apart")
def attention_between_rows():
    return coupled("attention_between_rows", lambda x: (x @ x.T).softmax(1) @ x)


@program("other results apart")
def by_the_number_of_rows():
    return coupled("by_the_number_of_rows", lambda x: x / len(x))


def in_chunks(name, cut):
    """As ghost batch normalization does. The trial's few rows make only one chunk."""
    model = model_of(
        name,
        lambda self, x: torch.cat([self.norm(each) for each in cut(self.body(x))]),
        body=mlp(),
        norm=nn.BatchNorm1d(3),
    )
    return fit(model, lambda x: (model(x) - x[:, :3]).square().mean(), sizes=(16, 24, 64))


@program("chunks of its batch")
def chunks_by_split():
    return in_chunks("chunks_by_split", lambda x: x.chunk(-(-len(x) // 8)))


@program("chunks of its batch")
def chunks_by_slices():
    return in_chunks("chunks_by_slices", lambda x: [x[at : at + 8] for at in range(0, len(x), 8)])


@program()
def batch_norm_of_centred_values():
    model = mlp(3, nn.BatchNorm1d(6), nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6))
    return fit(model, lambda x: (model(x) - x[:, :3]).square().mean())


def trimmed(name, longest):
    """To its longest row. In the first batch all are equally long, so comparing results shows nothing.

    It is split all the same, with every rank given all the lengths.
    """
    model = model_of(name, lambda self, x, n: self.body(x)[:, : longest(n)].mean(1), body=mlp())
    lengths = {7: torch.full((7,), 3), 8: torch.tensor([3] + [1] * 7)}
    return fit(model, lambda x: model(x, lengths[len(x)]).square().sum(), sizes=(7, 7, 8))


@program()
def trimmed_by_a_list():
    return trimmed("trimmed_by_a_list", lambda lengths: max(lengths.tolist()))


@program()
def trimmed_by_the_first_row():
    return trimmed("trimmed_by_the_first_row", lambda lengths: lengths[0])


@program()
def scaled_by_the_first_row():
    model = model_of("scaled_by_the_first_row", lambda self, x, scale: self.body(x) * scale[0], body=mlp())
    return fit(model, lambda x: model(x, torch.ones(7) if len(x) == 7 else x[:, 0]).square().sum(), sizes=(7, 7, 8))


@program("over all rows")
def a_branch_on_any_row():
    return coupled("a_branch_on_any_row", lambda x: x / 2 if (x > 0.8).any() else x)


@program("over all rows")
def a_summed_output():
    model = model_of("a_summed_output", lambda self, x: self.body(x).square().sum(), body=mlp())
    return fit(model, model)


@program("other results apart")
def time_first():
    model = type("time_first", (nn.GRU,), {})(2, 3)
    return fit(model, lambda x: model(x.view(-1, 2, 2))[0].square().mean())


@program("keeps a result")
def a_by_product():
    def forward(self, x):
        self.hidden = self.body(x)
        kept.append(len(kept))
        return self.hidden.tanh()

    model, kept = model_of("a_by_product", forward, body=mlp()), []
    return fit(model, lambda x: model(x).mean() + model.hidden.std()), kept


@program("has hooks")
def a_hook():
    model, seen = type("a_hook", (nn.Sequential,), {})(*mlp()), []
    model[1].register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    return fit(model, lambda x: model(x).square().mean()), seen


@program("by their numbers")
def a_graph():
    model = model_of("a_graph", lambda self, x, edges: self.body(x[edges[0]]), body=mlp())
    return fit(model, lambda x: model(x, torch.tensor([[0, len(x) - 1]])).square().mean(), (20, 20))


@program("argument in place")
def changing_its_input():
    model = type("changing_its_input", (nn.Sequential,), {})(nn.ReLU(inplace=True), mlp())
    return fit(model, lambda x: (model(x) @ x[:, :3].T).mean())


@program("over all rows")
def coupling_that_is_switched_on():
    def forward(self, x):
        return self.body(x) - self.strength * x.mean(0)[:3] if self.strength else self.body(x)

    model, strengths = model_of("coupling_that_is_switched_on", forward, body=mlp()), itertools.count()
    return fit(model, lambda x: (setattr(model, "strength", next(strengths) / 2), model(x))[1].square().mean())


@program("over all rows")
def coupling_from_a_late_step():
    def forward(self, x, step):
        return self.body(x) - x.mean(0)[:3] if step > 2 else self.body(x)

    model, steps = model_of("coupling_from_a_late_step", forward, body=mlp()), itertools.count(1)
    return fit(model, lambda x: model(x, next(steps)).square().mean(), (7, 7, 7, 7))


@program("does not scale")
def clipping_in_its_backward():
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, gradient: gradient.clamp(-0.01, 0.01))

    model = model_of("clipping_in_its_backward", lambda self, x: Clip.apply(self.body(x)), body=mlp())
    return fit(model, lambda x: model(x).square().mean())


@program()
def a_function_of_its_own_and_a_distribution():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
        backward = staticmethod(lambda ctx, gradient: -gradient * ctx.saved_tensors[0].cos())

    def forward(self, x):
        return torch.distributions.Categorical(logits=Reversed.apply(self.body(x))).entropy()

    model = model_of("Policy", forward, body=mlp())
    return fit(model, lambda x: model(x).square().mean())


@program("by counts")
def gradients_by_frequency():
    model = type("gradients_by_frequency", (nn.Embedding,), {})(3, 2, scale_grad_by_freq=True)
    return fit(model, lambda x: model(x[:, :3].argmax(1)).square().mean())


@program("nested tensor")
def a_padded_encoder():
    layer = nn.TransformerEncoderLayer(2, 2, 4, 0.0, batch_first=True)
    model = type("a_padded_encoder", (nn.TransformerEncoder,), {})(layer, 1, mask_check=False).eval()
    with torch.no_grad():
        return model(torch.randn(7, 4, 2), src_key_padding_mask=torch.arange(4) > torch.arange(7)[:, None])


def run_all():
    torch.set_default_dtype(torch.float64)
    try:
        return {name: (torch.manual_seed(0), function())[1] for name, (function, _) in PROGRAMS.items()}
    finally:
        torch.set_default_dtype(torch.float32)
