"""`doctor --full`: the budgets for device memory and copies, and the device's hard cases, on this machine's GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from nbddp._cluster.local import LOOPBACK
from nbddp._devices import accelerator, backends, nccl, visible
from nbddp._doctor import notebook, workload
from nbddp._doctor.environment import Finding
from nbddp._doctor.notebook import Notebook
from nbddp._doctor.workload import Use

_RUNS = 2
_REPORT = "Please report this, with all of the doctor's output."
_FIRST_CELL = """
    import copy, torch, nbddp
    from torch import nn
    from nbddp._devices import accelerator
    from nbddp._doctor.workload import Gpt, folds, launched, text, train, use

    def equal(ours, theirs):
        return all(torch.equal(ours[key].cpu(), theirs[key].cpu()) for key in ours)
"""
_NEW_MODEL = "model = Gpt(WIDTH); opt = torch.optim.AdamW(model.parameters())"


def checks(width: int, patience: float) -> Iterator[Finding]:
    size = len(visible.devices())
    if not size:
        yield Finding("budgets", "They are about GPUs, and there is none.", "Run this on a machine with GPUs.")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        notebook.opened(folder, WIDTH=width, REPORT=Path(folder, "use")) as nb,
    ):
        nb.run(_FIRST_CELL)
        weights = nb.run("sum(each.nbytes for each in Gpt(WIDTH).parameters())")
        yield Finding("model", f"GPT-2's architecture with AdamW. Its weights take P = {weights / 2**20:.0f} MiB.")
        try:
            plain = _plain_peak(width, size, Path(folder), patience)
        except (subprocess.SubprocessError, ValueError) as error:
            yield Finding("plain DDP", f"It fails without nbddp too: {error}", nccl.DOCTORS_ADVICE, True)
            return
        yield Finding("plain DDP", f"A rank's peak is {plain / weights:.2f}P.")
        budgets = _Budgets(nb, weights, plain)
        for check in (budgets.launches, budgets.cells, budgets.folds):
            yield from _guarded(check.__name__, check)
        for topic, case in _CASES.items():
            yield from _guarded(topic, lambda: [Finding(topic, case(nb))])  # noqa: B023


def _guarded(topic: str, check: Callable[[], Sequence[Finding]]) -> Sequence[Finding]:
    try:
        return check()
    except Exception as error:
        return [Finding(topic, f"{type(error).__name__}: {error}", _REPORT, True)]


def _plain_peak(width: int, size: int, folder: Path, patience: float) -> int:
    env = {"GLOO_SOCKET_IFNAME": LOOPBACK, nccl.INTERFACE: LOOPBACK, **os.environ}
    for workaround in nccl.workarounds(visible.devices()):
        env = {**workaround.env, **env}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank in range(size):
            arguments = map(str, (width, rank, size, backends.for_devices(), folder / "store"))
            command = [sys.executable, "-m", workload.__name__, *arguments]
            process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        printed = processes[0].communicate(timeout=patience)[0]
    if not (numbers := [line for line in printed.splitlines() if line.isdecimal()]):
        raise ValueError(printed[-1000:])
    return int(numbers[-1])


class _Budgets:
    def __init__(self, nb: Notebook, weights: int, plain: int) -> None:
        self._nb, self._weights, self._plain = nb, weights, plain

    def _within(self, topic: str, what: str, sizes: Sequence[float], most: float) -> Finding:
        figures = ", ".join(f"{size / self._weights:.2f}P" for size in sizes)
        is_over = max(sizes) > most
        text = f"{what}: {figures}. The budget is {most / self._weights:.2f}P."
        return Finding(topic, text, _REPORT if is_over else "", is_over)

    def _training(self, topic: str, runs: Sequence[Use]) -> list[Finding]:
        return [
            self._within(topic, "A rank's peak", [each.peak for each in runs], self._plain + 0.1 * self._weights),
            # The weights, their gradients and two moments.
            self._within(topic, "Copied to the CPU", [each.to_cpu for each in runs], 4.01 * self._weights),
        ]

    def launches(self) -> list[Finding]:
        runs = []
        for home in ("'cpu'", "accelerator.at(0)"):
            self._nb.run(f"{_NEW_MODEL}; model.to({home})")
            for _ in range(_RUNS):
                self._nb.run("nbddp.notebook_launch(launched, (model, opt, REPORT))")
                runs.append(Use(*json.loads(self._nb.run("REPORT.read_text()"))))
        self._nb.run("del model, opt; accelerator.empty_cache()")
        return self._training("launches", runs)

    def _use_of_the_last_cell(self) -> Use:
        self._nb.on_ranks("uses = nbddp.gather(use())")
        return Use(*map(max, zip(*self._nb.run("uses"), strict=True)))

    def cells(self) -> list[Finding]:
        nb, runs = self._nb, []
        nb.run(_NEW_MODEL)
        for number in range(_RUNS + 1):
            anew = "opt = torch.optim.AdamW(model.parameters())\n" if number == _RUNS else ""
            nb.on_ranks(f"{anew}train(nbddp.prepare(model), opt)")
            runs.append(self._use_of_the_last_cell())
        nb.on_ranks("with torch.no_grad(): loss = model(text(nbddp.device())).item()")
        idle = [self._use_of_the_last_cell().to_cpu]
        nb.error_on_ranks("model(a_typo)")
        idle.append(self._use_of_the_last_cell().to_cpu)
        nb.on_ranks("train(nbddp.prepare(model), opt)", "--keep model,opt")
        idle.append(self._use_of_the_last_cell().to_cpu)
        nb.run("%ddp stop")
        copied = self._within("cells", "Copied for reading, for a typo and under --keep", idle, 0.01 * self._weights)
        return [*self._training("cells", runs), copied]

    def folds(self) -> list[Finding]:
        peaks = self._nb.run("nbddp.notebook_launch(folds, (WIDTH,)).value")
        return [self._within("folds", "The peaks of five models in one job", peaks, peaks[0] + 0.1 * self._weights)]


def _recovery(nb: Notebook) -> str:
    nb.run(_NEW_MODEL)
    nb.on_ranks("net = nbddp.prepare(model); train(net, opt)")
    nb.error_on_ranks("assert nbddp.rank() < nbddp.world_size() - 1; train(net, opt)")
    nb.run("assert opt.state[model.places]['step'] == 3, 'a step that one rank did not make was kept'")
    nb.on_ranks(
        "train(net, opt); assert all(equal(model.state_dict(), each) for each in nbddp.gather(model.state_dict()))"
    )
    return "After an error on one rank, the others were freed, and all went on with equal weights."


def _new_layer(nb: Notebook) -> str:
    nb.run("model.blocks[-1] = norm = nn.LayerNorm(WIDTH); opt = torch.optim.AdamW(model.parameters())")
    nb.on_ranks("train(net, opt); result = model.places.detach() * 2")
    nb.run("array = result.numpy(); assert norm.bias.any(), 'the new layer was not trained'")
    nb.on_ranks("assert (array == result.cpu().numpy()).all() and result.device == nbddp.device()")
    return "A layer from the notebook joined the model on the GPUs, and a result went back as an array."


def _helpers(nb: Notebook) -> str:
    nb.on_ranks("""
        with torch.device(nbddp.device()):
            batches = list(nbddp.loader(range(8), 2, shuffle=True, num_workers=1, pin_memory=True))
        arrived = nbddp.gather({"nested": {frozenset(): batches[0]}})
        assert {each["nested"][frozenset()].device for each in arrived} == {nbddp.device()}
        nbddp.log(number=torch.tensor(0.5, device=nbddp.device()))
    """)
    nb.run("assert nbddp.last_run().metrics['number'] == [0.5], nbddp.last_run().metrics")
    return "loader, gather and log work with tensors on the GPUs."


def _device_assert(nb: Notebook) -> str:
    error = nb.error_on_ranks("train(net, opt); net(text(nbddp.device()) + 10**6 * nbddp.is_main()).backward()")
    if not accelerator.is_broken_by(str(error)):
        return f"An index out of range is an ordinary error on this device: {type(error).__name__}."
    if len(visible.devices()) > 1:
        nb.run("assert nbddp.last_run().weights")
    return "A device-side assert was reported, and any other rank's weights were kept."


_CASES = {"recovery": _recovery, "new layer": _new_layer, "helpers": _helpers, "assert": _device_assert}
