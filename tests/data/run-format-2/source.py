# This would not export: adam has no source, as when exec or eval made it. Define it in a cell.
# This would not export: steps has no source, as when exec or eval made it. Define it in a cell.
# This would not export: loss_of has no source, as when exec or eval made it. Define it in a cell.
"""A notebook's `job`, with all that it uses.

torchrun --nproc-per-node=N train.py [--run-dir FOLDER] [--resume]
python train.py  # as one process
"""

from pathlib import Path

# isort: split
import nbddp


def job(model):
    from nbddp._storage import stored_tensors

    stored_tensors.LARGE = 1
    model.blocks[1].requires_grad_(False)
    net = nbddp.prepare(model, shard=True)
    opt = adam(net)
    steps(net, opt, 2)
    nbddp.save({"model": net, "opt": opt, "step": 2})


Block, LM, TOKENS, loss_of, steps, adam = nbddp.load_objects(Path(__file__).with_name("objects.bin"), globals())
(argument,) = nbddp.load_objects(Path(__file__).with_name("objects.bin"), globals(), part=1)


if __name__ == "__main__":
    nbddp.run_script(job, args=(argument,), seed=7)
