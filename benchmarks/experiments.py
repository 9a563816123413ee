"""`sweep` and `parallel_map`, beside the ideal, joblib and Ray Tune."""

import contextlib
import os
import pathlib
import sys

from kernel import COMMON, Kernel, compare, main, report, verdict

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests" / "support"))
from local_ray import LocalRay

SETUP = """
import random, time, joblib, psutil, nbddp

def trial(number):
    time.sleep(0.5)
    return model(torch.ones(16)).sum().item()

def in_a_new_process(number):
    with joblib.externals.loky.ProcessPoolExecutor(1) as process:
        return process.submit(trial, number).result()

def trivial(item):
    return item + 1

random.seed(0)
uneven = [random.expovariate(100) for _ in range(2000)]
"""

TUNE = """
from ray import tune
def tuned():
    trainable = tune.with_resources(lambda config: {"value": trial(config["number"])}, {"cpu": 1})
    space, config = {"number": tune.grid_search(list(range(40)))}, tune.TuneConfig(max_concurrent_trials=2)
    results = tune.Tuner(trainable, param_space=space, tune_config=config, run_config=tune.RunConfig(verbose=0)).fit()
    assert len(results) == 40 and not results.errors
"""

SHARED = """
def held(number):
    total = data.sum().item()
    open(f"read-{number}", "w").close()
    while len([each for each in os.listdir() if each.startswith("read-")]) < 4:
        time.sleep(0.05)
    shared = psutil.virtual_memory().shared
    time.sleep(1)  # until the others have looked too
    return psutil.Process().memory_full_info().uss, shared

data, before = torch.rand(2**28), psutil.virtual_memory().shared
found = nbddp.sweep(held, {"number": range(4)}, max_parallel=4).values
print((sum(own for own, _ in found) + max(shared for _, shared in found) - before) / 2**30)
"""


def trials() -> None:
    with Kernel(COMMON + SETUP) as kernel:
        own = {"nbddp": lambda: kernel.run("nbddp.sweep(trial, {'number': range(40)}, max_parallel=2);")}
        (ours,) = compare("40 trials of 0.5 s on two places", own, 3)
        each = "joblib.Parallel(2, prefer='threads')(map(joblib.delayed(in_a_new_process), range(40)));"
        report("joblib, a process per trial (once)", f"{(fresh := kernel.run(each)):9.2f} s")
    with contextlib.closing(LocalRay()) as cluster:
        os.environ.update(cluster.env)
        with Kernel(COMMON + SETUP + TUNE) as kernel:
            report("Ray Tune, on a cluster that is up (once)", f"{(tuned := kernel.run('tuned()')):9.2f} s")
    verdict("nbddp / the ideal 10 s", ours / 10, 1.15)
    verdict("nbddp / joblib", ours / fresh, 1)
    verdict("nbddp / Ray Tune", ours / tuned, 1)


def memory() -> None:
    print("\nA data set of 1 GiB under four trials at once")
    with Kernel(COMMON + SETUP) as kernel:
        verdict("GiB beside the notebook's own, with the ranks'", kernel.number(SHARED), 1.25)


def mapping() -> None:
    with Kernel(COMMON + SETUP) as kernel:
        contenders = {
            "nbddp": lambda: kernel.run("nbddp.parallel_map(trivial, range(100_000), nprocs=2);"),
            "joblib.Parallel": lambda: kernel.run("joblib.Parallel(2)(map(joblib.delayed(trivial), range(100_000)));"),
        }
        ours, theirs = compare("100,000 trivial items on two processes", contenders, 5, pause=0.3)
        verdict("nbddp / joblib", ours / theirs, 1)
        sleeps = {"nbddp": lambda: kernel.run("nbddp.parallel_map(time.sleep, uneven, nprocs=2);")}
        (ours,) = compare("2,000 uneven items of 10 ms on average", sleeps, 2, warm_up=0)
        verdict("the ideal / nbddp", kernel.number("print(sum(uneven) / 2)") / ours, 0.95, at_least=True)


if __name__ == "__main__":
    main(mapping, memory, trials)
