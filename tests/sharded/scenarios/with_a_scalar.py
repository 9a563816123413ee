"""A parameter with no dimension, as CLIP has, stays whole and trains with the shards."""


# %%
class Scaled(LM):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens):
        return super().forward(tokens) * self.temperature.exp()


scaled = Scaled().double()
alone = copy.deepcopy(scaled)
nbddp.save_weights(scaled, "first")
with torch.device("meta"):
    blank = Scaled().double()
# %% %%ddp 2
nets = [nbddp.prepare(scaled, shard=True), nbddp.prepare(blank, shard=True, weights="first")]
opts = list(map(adam, nets))
for net, opt in zip(nets, opts, strict=True):
    steps(net, opt)
nbddp.save({"net": nets[1], "opt": opts[1]})
steps(nets[1], opts[1])
nbddp.restore({"net": nets[1], "opt": opts[1]})
# %% %%ddp
for model, opt in zip((scaled, blank), opts, strict=True):
    steps(nbddp.prepare(model, shard=True), opt)
nbddp.save_weights(blank, "second")
# %%
steps(alone, adam(alone), 2)
assert_close(scaled.state_dict(), alone.state_dict())
check(nbddp.prepare(Scaled().double(), weights="second"), alone)
assert abs(alone.temperature - 0.5) > 0.01
