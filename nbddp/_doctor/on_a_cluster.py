"""The doctor's check of a cluster."""

from __future__ import annotations

import ast
import contextlib
import os
import platform
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

import nbddp
from nbddp._cluster.nodes.remote_cluster import RemoteCluster
from nbddp._doctor import trial
from nbddp._doctor.environment import Finding

_KINDS = ("SlurmCluster", "SSHCluster", "RayCluster")
_FIX = "Mend what this says, and run the doctor again."
_NETWORK_FIX = (
    "The nodes must reach each other on any port. If they have several networks, set GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME in the launch's env."
)


def parse(text: str) -> RemoteCluster:
    """Of a call with plain values, as the notebook has it. Nothing in it is run."""
    with contextlib.suppress(SyntaxError, ValueError):
        call = ast.parse(text.strip(), mode="eval").body
        if isinstance(call, ast.Call) and (kind := ast.unparse(call.func).removeprefix("nbddp.")) in _KINDS:
            given = list(map(ast.literal_eval, call.args))
            named = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return _make(kind, given, named)
    raise TypeError(f"""--cluster takes a call with plain values, such as 'SSHCluster(["gpu1"])', not {text!r}""")


def _make(kind: str, given: list[object], named: dict[str, object]) -> RemoteCluster:
    try:
        cluster: RemoteCluster = getattr(nbddp, kind)(*given, **named)
    except ValueError as error:
        raise TypeError(str(error)) from None
    return cluster


def _describe() -> tuple[str, str, bool]:
    device = nbddp.device()
    versions = f"Python {platform.python_version()} at {sys.executable}, torch {torch.__version__}"
    return platform.node(), f"{versions}, in {os.getcwd()}", device.type != "cpu"


def checks(cluster: RemoteCluster, nprocs: int | None, patience: float, *, on_the_cpu: bool) -> Iterator[Finding]:
    """The first launch may queue for any length of time, and shows why. The second has `patience`."""
    with contextlib.closing(cluster):
        began = time.monotonic()
        options: dict[str, Any] = {"devices": "cpu" if on_the_cpu else None, "backend": "gloo", "timeout": patience}
        try:
            nodes = nbddp.notebook_launch(_describe, (), nprocs, cluster=cluster, display="text", **options).rank_values
        except Exception as error:
            is_the_network = any("rank" in note for note in getattr(error, "__notes__", ()))
            yield Finding("cluster", f"{type(error).__name__}: {error}", _NETWORK_FIX if is_the_network else _FIX, True)
            return
        yield Finding("cluster", f"{cluster!r} had its ranks up after {time.monotonic() - began:.1f} s.")
        per_node = len(nodes) // cluster.nodes
        for name, text, _ in nodes[::per_node]:
            yield Finding("node", f"{name}: {text}")
        yield from trial.launch(per_node, list(range(per_node)) if nodes[0][2] else None, patience, cluster)
