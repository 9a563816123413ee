"""Logs to TensorBoard and to wandb offline, and reads their files. It runs where there is only loopback."""

import io
import json
import os
import pathlib
import struct
import time

import optuna
import psutil
import torch
import wandb
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from wandb.proto.wandb_internal_pb2 import Record

import nbddp
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._supervisor import trackers
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.plan import FolderOptions
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.trackers import sinks

BLOCK = 32768


def job():
    for step in range(6):
        nbddp.log(loss=step + nbddp.rank())
        if step % 3 == 2 and nbddp.is_main():
            nbddp.log({"val/acc": step})
            nbddp.log_image("sample", torch.full((4, 6), step))


def curves_in_tensorboard(folder):
    events = EventAccumulator(str(folder), {"scalars": 0, "images": 0}).Reload()
    curves = {name: [(each.step, each.value) for each in events.Scalars(name)] for name in events.Tags()["scalars"]}
    for name in events.Tags()["images"]:
        curves[name] = [(each.step, shade(io.BytesIO(each.encoded_image_string))) for each in events.Images(name)]
    return curves


def shade(file):
    return Image.open(file).convert("L").getpixel((0, 0))


def records_in(path):
    """The file is a header of 7 bytes and then LevelDB's log format."""
    data, at, whole = path.read_bytes(), 7, b""
    while (at := at if BLOCK - at % BLOCK >= 7 else at + BLOCK - at % BLOCK) + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def curves_in_wandb(folder):
    """By each run's name."""
    runs = {}
    for path in pathlib.Path(folder).glob("wandb/offline-run-*/*.wandb"):
        records = list(records_in(path))
        curves = runs[next(each.run.display_name for each in records if each.HasField("run"))] = {}
        axes = {each.metric.name: each.metric.step_metric for each in records if each.metric.step_metric}
        for history in (each.history for each in records if each.HasField("history")):
            row = {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in history.item}
            for name, axis in axes.items():
                file = row.get(f"{name}.path")
                if name in row or file:
                    value = shade(path.parent / "files" / file) if file else row[name]
                    curves.setdefault(name, []).append((row[axis], value))
    return runs


def facts_in_wandb(path):
    """The value of `n` in its config, its exit code and its id."""
    records = list(records_in(path))
    config = {item.key: item.value_json for each in records for item in each.config.update}
    (code,) = (each.exit.exit_code for each in records if each.HasField("exit"))
    return config.get("n"), code, next(each.run.run_id for each in records if each.HasField("run"))


expected = {"loss": [(step, step + 0.5) for step in range(6)], "val/acc": [(0, 2), (1, 5)], "sample": [(0, 2), (1, 5)]}
writer, own = SummaryWriter("own"), wandb.init(name="own")
options = dict(nprocs=2, devices="cpu", run_dir="run", overwrite=True, display="none")
nbddp.notebook_launch(lambda: nbddp.log(old=1), log_to="tensorboard", **options)
nbddp.notebook_launch(job, log_to=["tensorboard", "wandb", writer, own], **options)
assert curves_in_tensorboard("run/tensorboard") == curves_in_tensorboard("own") == expected
assert curves_in_wandb("run") == {"job-run": expected}, curves_in_wandb("run")
assert wandb.run is own

# As in a sweep: several supervisors at once, with the same targets.
trials = [Supervisor(Job(Description("trial", "here", 1), Status(1)), Interrupts()) for _ in range(2)]
for number, trial in enumerate(trials):
    trial.open_folder(FolderOptions(f"t{number}"))
    trial.track(trackers.check(["wandb", writer, own]), apart=True)
    trial.observers.tell(lambda each, number=number: each.metrics(0, [("loss", 0, number, 1.0)]))
for trial in trials:
    trial.observers.close()
own.finish(), writer.close()


def until_told():
    nbddp.log(loss=1)
    while not os.path.exists("go on"):
        time.sleep(0.01)
    nbddp.log(loss=2)


def objective(trial):
    nbddp.log(loss=1)
    assert trial.suggest_int("n", 1, 2) == 1
    return 0


# The script's own wandb.init, by its default and by a notebook's, beside a run in the background.
background = nbddp.notebook_launch(until_told, nprocs=1, devices="cpu", run_dir="b", log_to="wandb", background=True)
while not sinks._wandb_ids or sinks._opening.locked():
    time.sleep(0.01)
for reinit in ("default", "finish_previous"):
    with wandb.init(name="beside", dir="beside", reinit=reinit) as beside:
        assert beside.name == "beside"
pathlib.Path("go on").touch()
background.wait()
wandb.teardown()

os.environ["WANDB_RUN_ID"] = "given"
study = optuna.create_study(sampler=optuna.samplers.GridSampler({"n": [1, 2]}))
nbddp.sweep(objective, study, n_trials=2, devices="cpu", max_parallel=2, run_dir="sweep", log_to="wandb")
nbddp.notebook_launch(lambda: nbddp.log(loss=1), nprocs=1, devices="cpu", run_dir="named", log_to="wandb")
wandb.teardown()

assert curves_in_wandb("b") == {"until_told-b": {"loss": [(0, 1), (1, 2)]}}
first, second = sorted(map(facts_in_wandb, pathlib.Path("sweep").glob("*/wandb/offline-run-*/*.wandb")))
assert (first[:2], second[:2]) == (("1", 0), ("2", 1)) and len({first[2], second[2], "given"}) == 3
assert [facts_in_wandb(path) for path in pathlib.Path("named").glob("wandb/offline*/*.wandb")] == [(None, 0, "given")]
apart = {f"trial-t{number}": {"loss": [(0, number)]} for number in range(2)}
assert {name: curves_in_tensorboard(f"own/{name}") for name in apart} == apart
assert {**curves_in_wandb("t0"), **curves_in_wandb("t1")} == apart
assert curves_in_wandb(".") == {"own": expected, **apart}, curves_in_wandb(".")
assert not [each for each in psutil.Process().children(recursive=True) if "wandb" in each.name()]
print("all is there")
