"""A compiled model is split and stays compiled, also where BatchNorm breaks its graph and the batch size changes."""

# %%
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.activation = torch.compiler.disable(torch.sin) if breaks else torch.sin
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()), nn.Linear(8, 3)

    def forward(self, x):
        return self.activation(self.head(self.body(x))) * 2


def train(way):
    torch.manual_seed(0), torch.compiler.reset()
    model, rows_seen, losses = Net(way == "with a break").double(), set(), []

    def backend(graph, _):
        def run(*inputs):
            rows_seen.update(len(each) for each in inputs if type(each) is torch.Tensor and each.dim() == 2)
            return graph(*inputs)

        return run

    if way == "in place":
        model.compile(backend=backend)
    net = torch.compile(model, backend=backend) if way == "wrapped" else model

    def loss_of(x):
        return F.cross_entropy(net(x), torch.arange(len(x)) % 3)

    step = torch.compile(loss_of, backend=backend) if way in ("in a function", "with a break") else loss_of
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for rows in (12, 12, 10, 12):
        loss = step(torch.randn(rows, 4).double())
        opt.zero_grad(), loss.backward(), opt.step(), losses.append(loss.item())
    return (losses, model.state_dict()), rows_seen


ways = {"wrapped": {5, 6}, "in place": {5, 6}, "in a function": {10, 12}, "with a break": {10, 12}}
run = nbddp.notebook_launch(lambda: list(map(train, ways)), nprocs=2, auto=True)
assert_close([numbers for numbers, _ in run.value], [train(None)[0]] * 4, rtol=1e-8, atol=1e-9)
assert (seen := [rows for _, rows in run.value]) == list(ways.values()), seen
# %%
assert len(NOTES) == 1 and "within a compiled function" in NOTES[0], NOTES
