"""The user's runs and sweeps that are going on on this machine, with a folder or not."""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from nbddp._run import run as runs
from nbddp._run.job import Job
from nbddp._run.run_table import short_path
from nbddp._supervisor.watching import registry

_ID_SHOWN = 8  # characters


class Running(NamedTuple):
    id: str
    folder: Path | None
    title: str
    where: str
    started: float  # seconds since the epoch
    origin: str = ""  # as in `Description`
    is_sweep: bool = False
    size: int = 0
    job: Job | None = None  # if this process started it

    @property
    def name(self) -> str:
        """What `load_run` and the command line take."""
        return short_path(self.folder) or self.id[:_ID_SHOWN]


def name_of(job: Job) -> str:
    """The same, for a terminal that is in any directory."""
    return job.status.run_id[:_ID_SHOWN] if job.status.folder is None else str(job.status.folder.path)


def _of_job(job: Job) -> Running:
    about, status = job.description, job.status
    folder, started = None if status.folder is None else status.folder.path, time.time() - status.elapsed
    return Running(status.run_id, folder, about.title, about.where, started, about.origin, job=job)


def _of_facts(run_id: str, facts: dict[str, Any]) -> Running:
    folder = Path(facts["folder"]) if facts.get("folder") else None
    title, where, started = facts.get("title", "run"), facts.get("where", ""), facts.get("started", time.time())
    more = {name: facts[name] for name in ("origin", "is_sweep", "size") if name in facts}
    return Running(run_id, folder, title, where, started, **more)


def find(origin: str = "") -> list[Running]:
    """Those whose origin begins with `origin`, oldest first. A sweep stands for its trials."""
    found = [_of_job(job) for job in runs.live_jobs() if job.description.origin.startswith(origin)]

    def is_wanted(facts: dict[str, Any]) -> bool:
        return not facts.get("is_trial") and str(facts.get("origin", "")).startswith(origin)

    with contextlib.suppress(OSError):  # no run could have registered either
        others = [_of_facts(*each) for each in registry.live(is_wanted).items()]
        known = {each.folder or each.id for each in found}
        found += [each for each in others if (each.folder or each.id) not in known]
    return sorted(found, key=lambda each: each.started)


def is_an_id(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(f"[0-9a-f]{{{_ID_SHOWN},32}}", name) is not None


def by_id(name: str) -> Running:
    for each in find():
        if each.id.startswith(name):
            return each
    raise FileNotFoundError(
        f"There is no folder {name}, and no live run of yours on this machine has that id. A run without a folder "
        "can be opened only while it goes on. `python -m nbddp watch` finds those that do."
    )
