"""A job with every source of randomness that a resume must carry over."""

JOB = """
    import random

    class Augmented(torch.utils.data.Dataset):
        def __len__(self): return len(X)
        def __getitem__(self, at): return X[at] + 0.1 * torch.randn(6) + random.random() + np.random.rand(), Y[at]

    def job(epochs=3, workers=4, anew=False, at_the_top=False, hook=lambda step: None):
        torch.manual_seed(1 + nbddp.rank())
        wide = nn.Linear(600, 600)  # more than DDP's first bucket holds
        model = nn.Sequential(nn.Linear(6, 600), nn.BatchNorm1d(600), nn.Dropout(0.3), wide, nn.Linear(600, 1))
        opt = torch.optim.AdamW(model.parameters(), 1e-3)
        sched = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=100)
        make = lambda: nbddp.loader(Augmented(), 8, shuffle=True, num_workers=workers)
        batches = None if anew else make()
        net = model if anew else nbddp.prepare(model)
        things = {"model": net, "opt": opt, "sched": sched}
        start = nbddp.restore({**things, "epoch": 0})["epoch"]
        net = nbddp.prepare(model)
        if at_the_top:
            next(iter(batches))
        for epoch in range(start, epochs):
            torch.rand(3)
            for x, y in batches or make():
                if at_the_top:
                    nbddp.save({**things, "epoch": epoch})
                loss = F.mse_loss(net(x), y)
                opt.zero_grad(), loss.backward(), opt.step(), sched.step()
                nbddp.log(loss=loss)
                if not at_the_top and sched.last_epoch % 3 != 0:
                    nbddp.save({**things, "epoch": epoch}, score=loss, mode="min")
                hook(sched.last_epoch)
            if epoch % 2:
                nbddp.save({**things, "epoch": epoch + 1})

    def equal(run, whole):
        assert_close(run.weights, whole.weights, rtol=0, atol=0)
        assert run.metrics == whole.metrics and run.checkpoints.best_score == whole.checkpoints.best_score
        assert len(run.metrics.to_pandas()) == len(whole.metrics.to_pandas())
        assert nbddp.load_run(run.checkpoints.last.parent.parent).metrics == whole.metrics
"""
