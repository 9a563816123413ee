"""A second launch on a two-node Ray cluster, beside Ray Train's TorchTrainer on the same cluster."""

import contextlib
import os
import pathlib
import sys

from kernel import COMMON, Kernel, compare, main, verdict

sys.path.append(str(pathlib.Path(__file__).parent.parent / "tests" / "support"))
from local_ray import LocalRay

NBDDP = """
import nbddp
cluster = nbddp.RayCluster(nodes=2)
def train(): step(nbddp.prepare(model))
"""

RAY_TRAIN = """
import ray.train.torch
def train(): step(ray.train.torch.prepare_model(model))
def fit():
    scaling = ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    ray.train.torch.TorchTrainer(train, scaling_config=scaling).fit()
"""


def second_launch() -> None:
    with contextlib.closing(LocalRay()) as cluster:
        os.environ.update(cluster.env)
        with Kernel(COMMON + NBDDP) as ours, Kernel(COMMON + RAY_TRAIN) as peer:
            contenders = {
                "nbddp": lambda: ours.run("run = nbddp.notebook_launch(train, nprocs=1, cluster=cluster)"),
                "TorchTrainer": lambda: peer.run("fit()"),
            }
            own, theirs = compare("One rank on each of two Ray nodes", contenders, 5, pause=1)
    verdict("nbddp / TorchTrainer", own / theirs, 0.25)


if __name__ == "__main__":
    main(second_launch)
