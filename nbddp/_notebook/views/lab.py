"""The kernel's side of `lab.js`, for the pages of a Jupyter server: JupyterLab and Notebook 7.

A page that is reloaded no longer knows which cell the kernel's updates are for, and a busy kernel answers no widget.
So the view listens to the kernel by itself, and asks over the control channel, which is heard while a cell runs.
"""

from __future__ import annotations

import functools
import importlib.resources
import json
import os
import re
import sys
import weakref
from typing import Any

from nbddp._notebook import shell
from nbddp._run.job import Job

_REQUEST = "nbddp_request"
_MOST_VIEWS = 64
_OTHER_FRONT_ENDS = ("COLAB_RELEASE_TAG", "DATABRICKS_RUNTIME_VERSION", "KAGGLE_KERNEL_RUN_TYPE")
_views: dict[str, tuple[str, bool, weakref.ref[Job]]] = {}  # the latest of each, and whether it will change


def _kernel_id() -> str | None:
    connection_file = getattr(getattr(shell.current().kernel, "parent", None), "connection_file", "")
    found = re.search(r"kernel-([0-9a-f-]{36})\.json$", connection_file)
    return found and found[1]


def is_here() -> bool:
    is_other = "google.colab" in sys.modules or any(name in os.environ for name in _OTHER_FRONT_ENDS)
    is_other |= "__vsc_ipynb_file__" in shell.current().user_ns
    has_control = hasattr(shell.current().kernel, "control_handlers")
    return "JPY_SESSION_NAME" in os.environ and not is_other and has_control and _kernel_id() is not None


def remember(key: str, html: str, job: Job, *, will_change: bool) -> None:
    shell.current().kernel.control_handlers[_REQUEST] = _answer
    _views.pop(key, None)
    _views[key] = html, will_change, weakref.ref(job)
    for old in list(_views)[:-_MOST_VIEWS]:
        _views.pop(old, None)


def _answer(stream: Any, identity: Any, request: dict[str, Any]) -> None:
    """In the kernel's control thread."""
    html, will_change, find = _views.get(str(request["content"].get("key")), (None, False, lambda: None))
    if (job := find()) is not None and request["content"].get("stop"):
        job.control.press_stop()
    content = {
        "status": "ok",
        "html": html,
        "live": will_change,
        "running": bool(job and job.status.state == "running"),
    }
    shell.current().kernel.session.send(stream, "nbddp_reply", content, request, identity)


@functools.cache
def _source() -> str:
    text = importlib.resources.files(__package__).joinpath("lab.js").read_text(encoding="utf-8")
    return " ".join(line.strip() for line in text.splitlines() if not line.lstrip().startswith("//"))


def _script(role: str, key: str) -> str:
    arguments = ", ".join(map(json.dumps, (role, key, _kernel_id())))
    return f"<script>({_source()})(document.currentScript.previousElementSibling, {arguments})</script>"


def following(key: str, html: str, job: Job) -> str:
    return f'<div data-running="{job.status.state == "running"}">{html}</div>{_script("view", key)}'


def button(key: str, *, kills: bool) -> str:
    """Hidden until its script has run, since it can do nothing without."""
    label, tip = (
        ("Kill", "End the ranks now, and lose their work") if kills else ("Stop", "Stop between two iterations")
    )
    return f'<span id="nbddp-{key}" data-label="{label}" title="{tip}"></span>{_script("button", key)}'
