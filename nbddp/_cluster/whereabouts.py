"""Where a detached run is, if its folder's lock cannot tell: in a batch job, or on a host of which this is a copy.

A small file in the folder of the run or the sweep says so. Reading it connects to no host.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nbddp._cluster.nodes import detached_files
from nbddp._cluster.slurm import slurm_commands as slurm
from nbddp._cluster.slurm.slurm_commands import JobId, JobInfo
from nbddp._storage import files

NAME = ".nbddp-whereabouts"
_LONGEST_PAUSE = 15.0  # seconds between two questions to Slurm about one job


@dataclass(frozen=True)
class InSlurm:
    id: str  # of the run or the sweep
    job: str
    cluster: str | None
    comment: str | None  # the job's, since Slurm's ids come round again
    ending: str | None = None  # in words, once the job is over; Slurm forgets it within minutes
    was_stopped: bool = False

    @property
    def job_id(self) -> JobId:
        return JobId(self.job, self.cluster)


@dataclass(frozen=True)
class OnHost:
    id: str
    host: str
    name: str  # of its folder there
    is_whole: bool = False  # it has ended, and this copy has its checkpoints and its result too
    trouble: str = ""  # why the copy does not keep up

    def advice(self, folder: Path) -> str:
        function = "list_runs" if (folder / "sweep.json").exists() else "load_run"
        return f"nbddp.{function}({str(folder)!r}, cluster=nbddp.SSHCluster({self.host!r}, python=...))"


class Standing(NamedTuple):
    """Of a run whose own files say that it is running."""

    state: str  # as in run.json
    text: str  # what it waits for, or how it has ended


def note(folder: Path, where: InSlurm | OnHost) -> None:
    with files.atomically(folder / NAME) as file:
        file.write(json.dumps(dataclasses.asdict(where)).encode())


def forget(folder: Path) -> None:
    (folder / NAME).unlink(missing_ok=True)


def of(folder: Path, facts: dict[str, Any]) -> tuple[Path, InSlurm | OnHost] | None:
    """With the folder that it is about, which for a trial is its sweep's."""
    top = folder.parent if "sweep" in facts else folder
    content = files.read_json(top / NAME)
    owner = files.read_json(top / "sweep.json") if "sweep" in facts else facts
    if not content or content.get("id") != owner.get("id"):
        return None
    with contextlib.suppress(TypeError):  # it is damaged
        if "host" in content:
            return top, OnHost(**content)
        if re.fullmatch(r"\d+", content.get("job", "")):
            return top, InSlurm(**content)
    return None


def standing(folder: Path, facts: dict[str, Any]) -> Standing | None:
    """None for a run that is nowhere else."""
    if (found := of(folder, facts)) is None or facts.get("sweep", found[1].id) != found[1].id:
        return None
    top, where = found
    if isinstance(where, OnHost):
        return Standing("running", where.trouble)
    if where.ending is None:
        try:
            job = _job(where)
        except FileNotFoundError:  # this machine has no Slurm
            return None
        except slurm.SlurmError as error:
            return Standing("running", f"Slurm does not say how job {where.job} is: {error}")
        if job is not None and job.is_live:
            return Standing("running", "" if job.state == "RUNNING" else job.waiting_text(where.job_id))
        where = _note_the_end(top, where, job)
    return Standing("stopped" if where.was_stopped else "failed", str(where.ending))


_asked: dict[tuple[str, str], tuple[float, float, JobInfo | None]] = {}  # when first and last, and the answer


def _job(where: InSlurm, *, afresh: bool = False) -> JobInfo | None:
    """The longer it has been watched, the less often Slurm is asked."""
    now = time.monotonic()
    first, last, job = _asked.get((where.id, where.job), (now, None, None))
    if afresh or last is None or now > last + min(_LONGEST_PAUSE, 0.5 + (now - first) / 20):
        job = slurm.info(where.job_id)
        job = job if job is not None and where.comment in (None, job.comment) else None
        _asked[where.id, where.job] = first, now, job
    return job


def _note_the_end(top: Path, where: InSlurm, job: JobInfo | None) -> InSlurm:
    printed = detached_files.last_words(top)
    if (state := slurm.ending(job, printed)) is None:
        words = f"Slurm job {where.job} ended before the run did."
    else:
        words = slurm.in_words(where.job_id, state)
    if state in ("FAILED", "COMPLETED", None) and printed:
        words += f" Its last output:\n{printed}\n"
    elif state == "FAILED":
        words += f" Its nodes must see {top}: choose a run_dir on a shared disk."
    where = dataclasses.replace(where, ending=f"{words} resume=True goes on from what the run had saved.")
    _close(top, where)
    return where


def _close(top: Path, where: InSlurm) -> None:
    with contextlib.suppress(OSError):  # it is another user's
        note(top, where)  # which also makes NFS look at the folder anew
        detached_files.remove_work(top)


def cancel_if_pending(folder: Path, facts: dict[str, Any]) -> None:
    """After a request to stop, which a job that is running finds in its folder."""
    top, where = of(folder, facts) or (None, None)
    if top != folder or not isinstance(where, InSlurm) or where.ending is not None:
        return
    if _job(where, afresh=True) is not None:
        slurm.run("scancel", "--quiet", "--state=PENDING", where.job, job=where.job_id)
        if (job := _job(where, afresh=True)) is not None and job.state == "CANCELLED":
            ending = f"Stopped while Slurm job {where.job} was pending."
            _close(folder, dataclasses.replace(where, ending=ending, was_stopped=True))


def check_is_free(folder: Path, facts: dict[str, Any], *, resumes: bool) -> None:
    """Raise unless a new job may have the folder of this run or sweep."""
    top, where = of(folder, facts) or (None, None)
    if top != folder or where is None:
        return
    is_live = facts.get("status") == "running" and (standing(folder, facts) or [None])[0] == "running"
    if isinstance(where, InSlurm) and is_live:
        raise RuntimeError(f"Slurm job {where.job} is using {folder}. Stop that run, or choose another run_dir.")
    if isinstance(where, OnHost) and (is_live or (resumes and not where.is_whole)):
        raise RuntimeError(
            f"{folder} is a copy of a run on {where.host}, which {'was still going' if is_live else 'has the rest'}. "
            f"Open it with {where.advice(folder)}, and wait() for it or stop() it. Or choose another run_dir."
        )
