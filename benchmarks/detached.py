"""A detached run beside a background one and a foreground one."""

from kernel import COMMON, Kernel, compare, main, report, verdict

SETUP = """
import time, nbddp

def idle(): pass

def returns_after(**how):
    began = time.perf_counter()
    run = nbddp.notebook_launch(idle, nprocs=2, **how)
    took = time.perf_counter() - began
    run.wait()
    print(took)

def steps(count=400):
    net, opt, began = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.0), time.perf_counter()
    for _ in range(count):
        loss = net(torch.ones(4, 16)).sum()
        time.sleep(0.005)
        loss.backward()
        opt.step()
        nbddp.log(loss=loss)
    return (time.perf_counter() - began) / count

def many():
    for at in range(250_000):
        nbddp.log(loss=1 / (at + 1), accuracy=at)
    nbddp.barrier()
    print("logged")
    time.sleep(600)
"""


def returning() -> None:
    with Kernel(COMMON + SETUP) as kernel:
        contenders = {
            "detach=True": lambda: kernel.number("returns_after(detach=True)"),
            "background=True": lambda: kernel.number("returns_after(background=True)"),
        }
        detached, background = compare("Until the launch returns", contenders, 7, pause=0.3)
    verdict("seconds more than in the background", detached - background, 1)


def per_step() -> None:
    launch = "print(nbddp.notebook_launch(steps, nprocs=2, run_dir='r', overwrite=True, detach={}).wait().value)"
    with Kernel(COMMON + SETUP) as kernel:
        contenders = {
            "detached": lambda: kernel.number(launch.format(True)),
            "in the foreground": lambda: kernel.number(launch.format(False)),
        }
        detached, foreground = compare("A step that sleeps for 5 ms", contenders, 5)
    verdict("detached / foreground", detached / foreground, 1.03)


def opening() -> None:
    with Kernel(COMMON + SETUP) as starter, Kernel(COMMON + SETUP) as watcher:
        starter.run("run = nbddp.notebook_launch(many, nprocs=2, detach=True)")
        try:
            starter.run("while 'logged' not in run.output(): time.sleep(0.2)\ntime.sleep(1)\nprint(run.run_dir)")
            folder = starter.printed.split()[-1]
            show = {"load_run and its display": lambda: watcher.run(f"opened = nbddp.load_run({folder!r})\nopened")}
            (seconds,) = compare("A live run with a million values, from another kernel", show, 3)
            report("values", f"{watcher.number('print(len(opened.metrics.to_pandas()))'):9,.0f}")
        finally:
            starter.run("run.stop()")
    verdict("seconds", seconds, 2)


if __name__ == "__main__":
    main(returning, per_step, opening)
