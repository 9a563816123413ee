"""What it costs that each run knows its code, and how long an export takes."""

import functools

from kernel import COMMON, Kernel, compare, main, verdict

# A launch without provenance is the same launch in the same kernel, with the describing switched off.
SWITCH = """
import itertools, nbddp
from nbddp._jobs import sources
from nbddp._storage.provenance import Provenance, SweepProvenance
folders, on = itertools.count(), (sources.of_call, sources.of_cell)

def record(wanted):
    sources.of_call, sources.of_cell = on if wanted else (lambda *_: SweepProvenance(), lambda *_: Provenance())

def empty(): pass
"""

# Forty definitions and as many constants, as in a day's notebook.
NOTEBOOK = "".join(
    f"RATE_{at} = {at / 7}\n"
    f"class Block{at}(torch.nn.Module):\n"
    f"    def forward(self, x, rate=RATE_{at}):\n"
    f"        return x * rate  # a comment\n"
    for at in range(40)
)
NOTEBOOK += f"def wide(): return len([{', '.join(f'Block{at}, RATE_{at}' for at in range(40))}])"

LARGE = """
import nbddp
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(30)))  # half a gigabyte
rows = [{"text": f"sample {at}", "label": at % 10} for at in range(1_000_000)]
def train(): return model, rows
"""


def provenance() -> None:
    with Kernel(COMMON + SWITCH + NOTEBOOK) as kernel:
        kernel.run("!git init -q && git -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m first")

        def seconds(cell: str, wanted: bool) -> float:
            kernel.run(f"record({wanted})")
            kernel.wait_until_idle()
            return kernel.run(cell)

        launch = "run = nbddp.notebook_launch({}, nprocs=2{})".format
        for title, cell, target in (
            ("An empty launch", launch("empty", ""), 1.05),
            ("With a run folder, in a git repository", launch("empty", ", run_dir=f'runs/{next(folders)}'"), 1.05),
            ("A launch that reaches forty classes", launch("wide", ""), 1.15),
            ("An empty cell", "%%ddp 2\npass", 1.2),
        ):
            contenders = {name: functools.partial(seconds, cell, name == "with") for name in ("with", "without")}
            recorded, bare = compare(title, contenders, 60, warm_up=3)
            verdict("with provenance / without", recorded / bare, target)


def large() -> None:
    with Kernel(COMMON + LARGE) as kernel:
        saving = (
            "with open('saved.pt', 'wb') as file:\n    torch.save((model, rows), file)\n    os.fsync(file.fileno())"
        )
        contenders = {
            "nbddp.export": functools.partial(kernel.run, "nbddp.export(train, 'exported', overwrite=True)"),
            "torch.save": functools.partial(kernel.run, saving),
        }
        own, saved = compare("Half a gigabyte of weights and a million samples, to disk", contenders, 5)
    verdict("export / torch.save", own / saved, 1.5)


if __name__ == "__main__":
    main(provenance, large)
