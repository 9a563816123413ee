"""The two ways to launch a function."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, ParamSpec, TypeVar

from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._cluster.torchrun import membership
from nbddp._jobs import executors, under_torchrun
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.spec import Invocation, JobSpec, check_auto
from nbddp._kernel import arguments, options
from nbddp._notebook.views import display as displays
from nbddp._run import tracebacks
from nbddp._run.run import Run
from nbddp._supervisor import trackers

Display = Literal["auto", "widget", "html", "text", "none"]
_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_clear_errors(function: Callable[_P, _T]) -> Callable[_P, _T]:
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: _P.args, **given: _P.kwargs) -> _T:
        try:
            arguments.check_keywords(function.__name__, given, known)
            return function(*args, **given)
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise

    return checked


@with_clear_errors
def notebook_launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    devices: Literal["cpu", "free"] | Sequence[int] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    env: Mapping[str, Any] | None = None,
    in_place: bool = True,
    bring_back: bool | Sequence[str] = False,
    background: bool = False,
    display: Display | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    overwrite: bool = False,
    max_restarts: int = 0,
    cluster: RemoteCluster | None = None,
    log_to: Any = None,
    detach: bool = False,
    independent: bool = False,
    auto: bool = False,
) -> Run:
    """Call `fn(*args, **kwargs)` on several ranks, update the notebook's models from rank 0, and return a `Run`.

    Each rank has the process group ready, its device selected, torchrun's environment variables set, and
    a copy of whatever `fn` uses from the notebook. Afterwards the models, optimizers and schedulers that it
    used are trained in place. If a rank fails, its exception is raised here and they are left as they were.
    An interrupt stops the ranks between two iterations, updates them, and raises `nbddp.Interrupted`.
    In a script under torchrun, the ranks are torchrun's processes, and each of them gets the `Run`.

    auto: `fn` is written for one GPU, and gives one process's results. nbddp splits its models' calls over the ranks.
    nprocs: the number of ranks. Default: one per visible GPU, or 1 without a GPU.
    devices: "cpu", or one GPU index per rank, such as [2, 3]. An index given twice is shared. "free" takes GPUs on
        which no other process computes, and waits for them.
    backend, timeout: of the process group. Default: NCCL on GPUs and gloo on the CPU; torch's timeout.
    seed: Python, NumPy and torch get `seed + rank`. Default: drawn from the notebook's torch generator.
    deterministic: use only deterministic algorithms, which can be slower.
    env: more environment variables for the ranks.
    in_place: False leaves the notebook's objects as they are; `run.weights` has the result.
    bring_back: True, or a list of names, also updates other variables and arguments, such as counters and histories.
    background: return at once and leave the kernel free. `run.wait()` or `run.stop()` then updates the notebook.
    detach: a background run that outlives the kernel. `nbddp.load_run(run.run_dir)` opens it from any other.
    display: "auto", "widget", "html", "text" or "none". Default: $NBDDP_DISPLAY, or "auto".
    run_dir: a folder for the metrics, the logs and the checkpoints of `nbddp.save`.
    resume: True goes on with the run in `run_dir`; a path goes on from another run's checkpoint.
    overwrite: replace the run in `run_dir`.
    max_restarts: launch again after a failure, this many times. `nbddp.restore` then finds the last checkpoint.
    cluster: a `SlurmCluster`, `SSHCluster` or `RayCluster`, to run `nprocs` ranks on each of its nodes.
    log_to: "tensorboard", "wandb", a `SummaryWriter`, a wandb run, a callable `(values, step)`, or a list of them.
    independent: each rank is meant to train a model of its own, so nbddp neither compares nor adds any averaging.
    """
    return _launch(False, **locals())


@with_clear_errors
def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    devices: Literal["cpu", "free"] | Sequence[int] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    env: Mapping[str, Any] | None = None,
    in_place: bool = True,
    bring_back: bool | Sequence[str] = False,
    background: bool = False,
    display: Display | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    overwrite: bool = False,
    max_restarts: int = 0,
    cluster: RemoteCluster | None = None,
    log_to: Any = None,
    detach: bool = False,
    independent: bool = False,
    auto: bool = False,
) -> Run:
    """`notebook_launch` for code written for `torch.multiprocessing.spawn`: calls `fn(local_rank, *args)`."""
    return _launch(True, **locals())


def _launch(pass_rank: bool, fn: Any, args: Any, kwargs: Any, **given: Any) -> Run:
    options.check_platform()
    bring_back = options.check_bring_back(given.pop("bring_back"), given["in_place"])
    collector = WriteBack(in_place=options.check_flag("in_place", given.pop("in_place")))
    common = take_job_options(given)
    member, kwargs = membership.current(), {} if kwargs is None else kwargs
    ranks = options.resolve(**given) if member is None else under_torchrun.resolve(member, **given)
    roots = arguments.check_call(fn, args, kwargs, launcher="spawn" if pass_rank else "notebook_launch")
    call = Invocation(fn, args, kwargs, roots, bring_back, pass_rank)
    return executors.submit(JobSpec(arguments.name_of(fn), ranks, call=call, **common), collector)


def take_job_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take out and check the options that a launch and a sweep share. Gives them as the fields of a `JobSpec`."""
    executor = "background" if options.check_flag("background", given.pop("background")) else "foreground"
    log_to = trackers.check(given.pop("log_to"))
    if options.check_flag("detach", given.pop("detach")):
        executor = "detached"
        options.check_detachable(log_to)
    independent = options.check_flag("independent", given.pop("independent"))
    return {
        "watch": displays.choose(options.check_display(given.pop("display"))),
        "folder": options.check_folder(given.pop("run_dir"), given.pop("resume"), given.pop("overwrite")),
        "executor": executor,
        "max_restarts": options.check_restarts(given.pop("max_restarts")),
        "log_to": log_to,
        "independent": independent,
        "auto": check_auto(options.check_flag("auto", given.pop("auto")), independent),
    }
