"""Slurm's command-line tools, and what their answers mean."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbddp._devices import nccl

# A notebook may itself be a job step, whose variables would shrink a new job or step without a word. The others change
# what the tools list, or belong to this machine.
_DROPPED = (
    *("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "PMI_", "PMIX_"),
    *(*nccl.CHOOSING_DEVICES, "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR", "XDG_RUNTIME_DIR"),
)
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_FIELDS = [
    "State",
    "Reason",
    "StartTime",
    "TimeLeft",
    "TimeLimit",
    "NodeList",
    "PreemptTime",
    "NumNodes",
    "NumCPUs",
    "Comment",
]
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "COMPLETING", "REQUEUE")
# Slurm may accept a job that it will never start, and give one of these as its reason.
_HOPELESS = re.compile(
    r"PartitionConfig|PartitionTimeLimit|BadConstraints|Invalid(Account|QOS)|(QOS|Assoc)Max\w+PerJob.*"
)

# How a job can end: its state, what slurmstepd and srun print for that, and our words.
_ENDINGS = (
    ("OUT_OF_MEMORY", "oom.kill|Out Of Memory|(?i:exceeded .*memory limit)", "was killed for taking too much memory"),
    ("NODE_FAIL", "DUE TO NODE FAILURE|Node failure on", "has ended because one of its nodes failed"),
    ("TIMEOUT", "DUE TO TIME LIMIT", "has reached its time limit"),
    ("PREEMPTED", "DUE TO PREEMPTION", "was preempted"),
    ("CANCELLED", "JOB .* CANCELLED AT|STEP .* CANCELLED AT", "was cancelled"),
)
_ADVICE = {"OUT_OF_MEMORY": ' Ask for more, as in SlurmCluster(memory="64G"), or use a smaller batch.'}


class SlurmError(OSError):
    """A tool has failed. The text is its own."""


class JobId(NamedTuple):
    number: str
    cluster: str | None = None  # where there are several

    def __str__(self) -> str:
        return self.number


class JobInfo(NamedTuple):
    state: str
    reason: str
    start: str | None  # the expected one, while it is pending
    seconds_left: float
    limit: float  # in seconds
    node_list: str
    is_preempted: bool
    nodes: int
    cpus: int  # of all nodes together
    comment: str

    @property
    def is_live(self) -> bool:
        return self.state.startswith(_LIVE)

    def check_can_start(self) -> None:
        if self.state == "PENDING" and _HOPELESS.fullmatch(self.reason):
            raise ValueError(
                f"Slurm would never start this job, for the reason {self.reason}. Ask for less, or for another "
                "partition. `scontrol show partition` has their limits."
            )

    def waiting_text(self, job: JobId) -> str:
        reason = "" if self.reason in ("None", "") else f" ({self.reason})"
        start = f"Slurm expects it to start at {self.start}." if self.start else "Slurm has no expected start yet."
        return f"Slurm job {job} is {self.state.lower()}{reason}. {start}"


def environment(env: Mapping[str, str], job: JobId | None = None) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if name in _KEPT or not name.startswith(_DROPPED)}
    return {**kept, **({"SLURM_CLUSTERS": job.cluster} if job and job.cluster else {})}


def check_installed() -> None:
    if missing := [tool for tool in ("sbatch", "srun", "squeue", "scancel") if shutil.which(tool) is None]:
        raise FileNotFoundError(
            f"SlurmCluster needs Slurm's {', '.join(missing)} on the PATH. Run the notebook on a login node, or in an "
            "allocation. For a machine that you reach by ssh, use SSHCluster."
        )


def run(*command: str, job: JobId | None = None, script: str = "", env: Mapping[str, str] | None = None) -> str:
    """The kernel's interrupt does not reach the tool, which might leave a job whose id nobody knows."""
    own = {**environment(os.environ if env is None else env, job), **({} if script else {"SLURM_TIME_FORMAT": "%F %T"})}
    done = subprocess.run(
        command, input=script, capture_output=True, text=True, errors="replace", env=own, start_new_session=True
    )
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout


def submit(arguments: Sequence[str], script: str, env: Mapping[str, str]) -> JobId:
    try:
        printed = run("sbatch", "--parsable", *arguments, script=script, env=env)
    except SlurmError as error:
        raise ValueError(f"Slurm refuses this job:\n{error}") from None
    if (found := re.search(r"^(\d+)(?:;(\S+))?\s*\Z", printed, re.MULTILINE)) is None:
        raise SlurmError(f"sbatch printed no job id, but: {printed.strip()}")
    return JobId(found[1], found[2])


def cancel(job: JobId) -> None:
    run("scancel", "--quiet", job.number, job=job)


def info(job: JobId) -> JobInfo | None:
    """None if Slurm no longer knows the job. `sacct` would, but it may be switched off."""
    try:
        columns = ",".join(f"{field}:|" for field in _FIELDS)
        printed = run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}", job=job)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    if not (lines := [line for line in printed.splitlines() if line.count("|") >= len(_FIELDS)]):
        return None
    fields = map(str.strip, lines[0].split("|"))
    state, reason, start, left, limit, node_list, preempted, nodes, cpus, comment, *_ = fields
    return JobInfo(
        state=state,
        reason=reason,
        start=start if start[:1].isdecimal() else None,
        seconds_left=0.0 if left == "INVALID" else _seconds(left),  # which is Slurm's word for a time below 0
        limit=_seconds(limit),
        node_list=node_list,
        is_preempted=preempted[:1].isdecimal(),
        nodes=int(nodes) if nodes.isdecimal() else 1,
        cpus=int(cpus) if cpus.isdecimal() else 1,
        comment=comment,
    )


def _seconds(text: str) -> float:
    """Of [[days-]hours:]minutes:seconds. Anything else is no limit."""
    if not re.fullmatch(r"[\d:-]+", text):
        return math.inf
    numbers = map(int, reversed(re.split("[:-]", text)))
    return float(sum(number * unit for number, unit in zip(numbers, (1, 60, 3600, 86400), strict=False)))


def node_names(job: JobId, node_list: str) -> list[str]:
    return run("scontrol", "show", "hostnames", node_list, job=job).split()


def has_gpus(partition: str | None, cluster: str | None) -> bool:
    """Whether some node of these partitions has any. None is the default partition."""
    wanted = set() if partition is None else set(partition.split(","))
    for line in run("sinfo", "--noheader", "--all", "--format=%P|%G", job=JobId("", cluster)).splitlines():
        name, _, resources = line.partition("|")
        if (name.rstrip("*") in wanted or (not wanted and name.endswith("*"))) and re.search(r"\bgpu:", resources):
            return True
    return False


def ending(found: JobInfo | None, printed: str = "") -> str | None:
    """The state in which a job has ended or is ending. While it is COMPLETING, only what its steps printed tells."""
    state = "" if found is None else found.state
    if found is not None and found.is_preempted and found.is_live:
        return "PREEMPTED"
    is_running = state == "RUNNING"  # then only a step has ended
    for name, pattern, _ in _ENDINGS:
        if state == name or (re.search(pattern, printed) and not (is_running and name == "CANCELLED")):
            return name
    return None if found is None or found.is_live else state


def in_words(job: JobId, state: str) -> str:
    words = next((words for name, _, words in _ENDINGS if name == state), f"has ended as {state}")
    return f"Slurm job {job} {words}.{_ADVICE.get(state, '')}"
