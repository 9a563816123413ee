"""The two ways to use several GPUs without one training across them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from nbddp._api import Display, take_job_options, with_clear_errors
from nbddp._cluster import machine
from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._cluster.torchrun import membership
from nbddp._devices import visible
from nbddp._jobs import executors, sweeps, under_torchrun
from nbddp._jobs.collectors import Gather
from nbddp._jobs.spec import Invocation, JobSpec, OnRanks
from nbddp._kernel import arguments, options
from nbddp._kernel.experiments import grid, pool, study
from nbddp._kernel.experiments.items import count_calls, indexable
from nbddp._notebook.views import display as displays
from nbddp._notebook.views import sweep_view
from nbddp._run import goal
from nbddp._run.runs import Runs


@with_clear_errors
def sweep(
    fn: Callable[..., Any],
    trials: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | Any,
    *,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    nprocs: int = 1,
    devices: Literal["cpu", "free"] | Sequence[int] | None = None,
    max_parallel: int | None = None,
    n_trials: int | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    env: Mapping[str, Any] | None = None,
    background: bool = False,
    detach: bool = False,
    display: Display | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_code_change: bool = False,
    max_restarts: int = 0,
    cluster: RemoteCluster | None = None,
    log_to: Any = None,
    independent: bool = False,
    auto: bool = False,
) -> Runs:
    """Call `fn` once for each trial, side by side on all the GPUs, and return their `Runs`.

        runs = nbddp.sweep(train, {"lr": [1e-3, 3e-4], "seed": range(5)}, metric="val_loss", mode="min")
        runs.best().load_into(model=model)

    Each trial starts from the notebook's objects as they are now, with the same seed, and leaves them as they are.
    One that fails costs only itself. An interrupt raises `nbddp.Interrupted`, whose `runs` has what was done.

    trials: a dict of lists, for every combination; a list of dicts; or an Optuna study, for which `fn` gets the trial.
    metric: the score: a name given to `nbddp.log`, or a key of the dict that `fn` returns. Default: what it returns.
    mode: "min" or "max", whichever is the best score. Default: a study's direction. Without one, no trial is the best.
    nprocs: the ranks of each trial.
    devices: the pool. "cpu", "free", or GPU indices, of which one given twice takes two trials. Default: all GPUs.
    max_parallel: the most trials at once. Default: as many as the pool, or else the cores, can take.
    n_trials: how many to run. A study needs it.
    run_dir: the sweep's folder, with a run folder for each trial. Default: a new one under nbddp-runs/.
    resume: skip the trials in `run_dir` that have finished with the same values. It is refused if their code changed.
    allow_code_change: with `resume`, keep the finished trials and the checkpoints even so.
    cluster: a `SlurmCluster`, `SSHCluster` or `RayCluster`. Each trial runs on one of its nodes.

    The other options are those of `notebook_launch`.
    """
    given = dict(locals())
    options.check_platform()
    if (member := membership.current()) is not None and member.size > 1:
        raise RuntimeError(
            "A sweep starts ranks of its own, so each of torchrun's processes would run all trials. Run this script "
            "with plain python."
        )
    count, most = options.check_count("n_trials", n_trials), options.check_count("max_parallel", max_parallel)
    goal.check(metric, mode)
    options.check_flag("resume", resume)
    if options.check_flag("allow_code_change", allow_code_change) and not resume:
        raise ValueError("allow_code_change=True keeps the trials of a sweep that is resumed. Add resume=True.")
    common, title = take_job_options(given), arguments.name_of(fn)
    if not grid.is_study(trials):
        count = len(trials := grid.spelled_out(fn, trials, count))
    elif count is None:
        raise ValueError("A study has no end of its own. Say how many trials to run, as in n_trials=40.")
    elif count > grid.MOST_TRIALS:
        raise ValueError(f"That is over {grid.MOST_TRIALS:,} trials. Lower n_trials.")
    elif detach:
        raise ValueError("A study stays in the kernel, so its sweep cannot be detached. Use background=True.")
    else:
        arguments.check_call(fn, (None,), {}, launcher="sweep")
        study.check_mode(trials, metric, mode)
    shared = {"backend": backend, "timeout": timeout, "seed": seed, "deterministic": deterministic, "env": env}
    ranks, places = pool.divide(1 if nprocs is None else nprocs, devices, most, count, **shared, cluster=cluster)
    listed = None if grid.is_study(trials) else trials
    call = Invocation(OnRanks("nbddp._training.trials:run"), (fn, listed), {}, {title: fn, "trials": listed})
    show = sweep_view.choose(options.check_display(display))
    spec = JobSpec(title, ranks, call=call, **common)
    return sweeps.submit(
        spec, fn, trials, count, places, show, allow_code_change=allow_code_change, metric=metric, mode=mode
    )


@with_clear_errors
def parallel_map(
    fn: Callable[[Any], Any],
    items: Any,
    *,
    batch_size: int | None = None,
    cat: bool = False,
    nprocs: int | None = None,
    devices: Literal["cpu", "free"] | Sequence[int] | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    env: Mapping[str, Any] | None = None,
    display: Display | None = None,
    cluster: RemoteCluster | None = None,
) -> Any:
    """Call `fn` on each item, on all the GPUs, and return the results on the CPU, in the items' order.

        vectors = nbddp.parallel_map(embed, texts, batch_size=256, cat=True)

    Ranks take work as they fall free, and none waits for another. In `fn`, `nbddp.prepare(model)` only moves the model.
    After an error or an interrupt, `nbddp.last_run().value` has each finished result by its index.

    items: a sequence, tensor, array, DataFrame, map-style data set or iterator.
    batch_size: give `fn` slices of this size. A data set's are collated.
    cat: join the results, as `gather` does.
    nprocs: the number of ranks. Default: one per GPU, or one per core without a GPU.

    The other options are those of `notebook_launch`.
    """
    options.check_platform()
    arguments.check_call(fn, (None,), {}, launcher="parallel_map")
    size, joins = options.check_count("batch_size", batch_size), options.check_flag("cat", cat)
    watch, items = displays.choose(options.check_display(display)), indexable(items)
    count, title = count_calls(items, size), arguments.name_of(fn)
    given = {"backend": "gloo", "seed": seed, "deterministic": deterministic, "env": env}  # NCCL is slow to start
    if (member := membership.current()) is not None:
        wanted = under_torchrun.resolve(member, nprocs, devices, cluster=cluster, **given)
    else:
        is_on_the_cpu = str(devices) == "cpu" or (devices is None and not visible.devices())
        if nprocs is None and cluster is None and is_on_the_cpu:
            nprocs = max(1, min(count, machine.usable_cores()))
        wanted = options.resolve(nprocs, devices, cluster=cluster, **given)
    call = Invocation(OnRanks("nbddp._training.mapping:run"), (fn, items, size), {}, {title: fn, "items": items})
    collector = Gather(count, in_batches=size is not None, cat=joins)
    return executors.submit(JobSpec(title, wanted, watch, call), collector).value
