"""Keeps a local copy of the folder of a detached run that lives on an SSH host. It is then read as any other is.

The facts, the metrics, the logs and the images follow while it runs. Checkpoints and results may be huge, so they
come when something needs them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes import detached_files
from nbddp._cluster.nodes.host_files import FileInfo, Listing
from nbddp._cluster.nodes.node import NodeLost, results
from nbddp._cluster.ssh.ssh_cluster import SSHCluster
from nbddp._cluster.whereabouts import OnHost
from nbddp._compat.debug_log import log
from nbddp._storage import files
from nbddp._storage.stored_tensors import POOL, SHARDS
from nbddp._transfer.memory.segment import Segment

_INFO_FILES = ("run.json", "sweep.json")
_STOP = ".nbddp-stop"
_EVERY = 0.3  # seconds between two looks, at least
_LONGEST_RETRY = 30.0
_WORTH_SAYING = 1 << 28  # bytes

_mirrors: dict[Path, Mirror] = {}


def call(cluster: SSHCluster, function: str, *arguments: Any, fd: int | None = None) -> Any:
    """One of `host_files.py`, on the first host."""
    with cluster._connected(1) as (node,):
        return results([node.ask(wire.FileCall(function, arguments), fd)])[0]


class Mirror:
    def __init__(self, cluster: SSHCluster, name: str, folder: Path) -> None:
        """`name` is the folder's on the host."""
        self.cluster, self.name, self.folder = cluster, name, folder
        self.is_cut_off = False
        self.has_starter = False  # this kernel is yet to take the run's outcome
        self._lock = threading.RLock()
        self._seen: dict[str, FileInfo] = {}  # as they were on the host when they were copied
        self._stops: dict[str, bytes] = {}
        self._settled: set[tuple[str, str]] = set()  # what was fetched of runs that had ended
        self._follower: threading.Thread | None = None
        _mirrors[folder] = self

    def call(self, function: str, path: str = "", *arguments: Any, fd: int | None = None) -> Any:
        return call(self.cluster, function, f"{self.name}/{path}", *arguments, fd=fd)

    @property
    def facts(self) -> dict[str, Any]:
        return files.read_json(self.folder / "sweep.json") or files.read_json(self.folder / "run.json")

    def _note(self, **changes: Any) -> None:
        facts = self.facts
        _, old = whereabouts.of(self.folder, facts) or (None, None)
        new = OnHost(facts["id"], self.cluster.hosts[0], self.name, isinstance(old, OnHost) and old.is_whole)
        if (new := dataclasses.replace(new, **changes)) != old:
            whereabouts.note(self.folder, new)

    def upload(self) -> None:
        """Make the host's folder like this one, which a launch has just prepared."""
        listing, own = self.call("listing"), list(detached_files.own_files(self.folder))
        if listing.files and not listing.dead.intersection(_INFO_FILES):
            raise RuntimeError(f"Another run is using {listing.folder}. Stop that one, or choose another run_dir.")
        stale = [*(listing.files.keys() - own), detached_files.FOLDER, _STOP]
        call(self.cluster, "remove", [f"{self.name}/{path}" for path in stale])
        for path in own:
            if not self._has(path, listing.files.get(path)):
                with open(self.folder / path, "rb") as file:
                    self.call("write", path, os.fstat(file.fileno()).st_mtime_ns, fd=file.fileno())
        self._seen = dict(self.call("listing").files)
        self._note(is_whole=False)

    def _has(self, path: str, theirs: FileInfo | None) -> bool:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.folder / path)
            return theirs is not None and (status.st_size, status.st_mtime_ns) == theirs[:2]
        return False

    def follow(self) -> None:
        """Keep up in a thread, until the run has ended."""
        if self.facts.get("status") == "running" and (self._follower is None or not self._follower.is_alive()):
            self._follower = threading.Thread(target=self._follow, name="nbddp-mirror", daemon=True)
            self._follower.start()

    def _follow(self) -> None:
        retry = 1.0
        while _mirrors.get(self.folder) is self and self.facts.get("status") == "running":
            began = time.monotonic()
            try:
                self.update()
                retry, self.is_cut_off = 1.0, False
                time.sleep(max(_EVERY, 3 * (time.monotonic() - began)))
            except (OSError, StartError) as error:
                log.debug("cannot follow %s", self.folder, exc_info=error)
                self.is_cut_off = True
                with contextlib.suppress(OSError, KeyError):
                    self._note(trouble=f"This may be out of date, and the run may be going on. Trying again: {error}")
                time.sleep(retry := min(_LONGEST_RETRY, 2 * retry))

    def update(self, is_wanted: Callable[[str], bool] = lambda _: False) -> None:
        """Copy what is new of the light files, and of the heavy ones that are wanted. Pass on requests to stop."""
        with self._lock:
            listing: Listing = self.call("listing")
            if not any(name in listing.files for name in _INFO_FILES):
                return self._give_up(listing)
            # These are read first and written last, so that a run never counts as ended before all of it is here.
            infos = [path for path in listing.files if os.path.basename(path) in _INFO_FILES]
            changed = [
                path for path in infos if self._seen.get(path) != listing.files[path] or self._died(path, listing)
            ]
            contents = dict(zip(changed, self._read([(path, 0) for path in changed]), strict=True))
            found = self.call("listing").files if changed else listing.files
            wanted = [path for path in found if path not in infos and (not _is_heavy(path) or is_wanted(path))]
            self._copy({path: found[path] for path in wanted if os.path.basename(path) not in _INFO_FILES})
            for path in self._seen.keys() - found.keys():
                del self._seen[path]
                (self.folder / path).unlink(missing_ok=True)
            for path in sorted(contents, key=lambda each: "/" not in each):
                self._write_info(path, contents[path], listing)
            self._note()
            self._pass_on_stops(path for path in infos if path not in listing.dead)

    def _died(self, path: str, listing: Listing) -> bool:
        return path in listing.dead and files.read_json(self.folder / path).get("status") == "running"

    def _write_info(self, path: str, content: bytes | None, listing: Listing) -> None:
        if content is None:
            return
        facts, target = json.loads(content), self.folder / path
        if "/" not in path and path not in listing.dead and self.facts.get("status") == "running" != facts["status"]:
            return  # until its process has let go, so that a resume can follow at once
        if path in listing.dead and facts.get("status") == "running" and self._is_unchanged(path, listing):
            printed = f" Its last output:\n{listing.log}\n" if listing.log else ""
            outcome = f"Its supervising process on {self.cluster.hosts[0]} ended before it did.{printed}"
            facts.update(status="failed", outcome=f"{outcome} resume=True goes on from what it had saved.")
        target.parent.mkdir(0o755, parents=True, exist_ok=True)
        if "/" not in path and facts["id"] != self.facts.get("id"):  # first, or it would read as a run that was killed
            whereabouts.note(self.folder, OnHost(facts["id"], self.cluster.hosts[0], self.name))
        with files.atomically(target) as file:
            file.write(json.dumps(facts, indent=2).encode())
        self._seen[path] = listing.files[path]

    def _is_unchanged(self, path: str, listing: Listing) -> bool:
        """A sweep may have started the trial again since it was found dead."""
        return "/" not in path or bool(self.call("listing").files.get(path) == listing.files[path])

    def _give_up(self, listing: Listing) -> None:
        if (facts := self.facts).get("status") != "running":
            raise FileNotFoundError(f"{listing.folder} is no longer on {self.cluster.hosts[0]}.")
        facts.update(status="failed", outcome=f"{listing.folder} is no longer on {self.cluster.hosts[0]}.")
        with files.atomically(self.folder / _INFO_FILES["trials" in facts]) as file:
            file.write(json.dumps(facts, indent=2).encode())

    def _read(self, parts: list[tuple[str, int | None]]) -> list[Any]:
        """All in one round trip. A file that has gone meanwhile gives None."""
        with self.cluster._connected(1) as (node,):
            return results([node.ask(wire.FileCall("read", (f"{self.name}/{path}", start))) for path, start in parts])

    def _copy(self, listed: dict[str, FileInfo]) -> None:
        new = {path: info for path, info in listed.items() if self._seen.get(path) != info}
        self._seen.update({path: new.pop(path) for path, info in list(new.items()) if self._has(path, info)})
        if (size := sum(info.size for path, info in new.items() if _is_heavy(path))) > _WORTH_SAYING:
            print(f"nbddp: Fetching {size / 2**30:.1f} GiB from {self.cluster.hosts[0]}.", file=sys.stderr, flush=True)
        light = [path for path in new if not _is_heavy(path)]
        batches = [light[start : start + 64] for start in range(0, len(light), 64)]
        for paths in (*batches, *([path] for path in new if _is_heavy(path))):
            starts = [self._start_of(path, new[path]) for path in paths]
            contents = self._read(list(zip(paths, starts, strict=True)))
            for path, start, content in zip(paths, starts, contents, strict=True):
                if content is not None:
                    self._store(path, start, content, new[path])

    def _start_of(self, path: str, info: FileInfo) -> int | None:
        """Where to go on with a file that has only grown."""
        known, target = self._seen.get(path), self.folder / path
        grows = path.endswith((".jsonl", ".log")) or "tfevents" in path
        if grows and known is not None and known.inode == info.inode and target.exists() and known.size <= info.size:
            return target.stat().st_size
        return 0 if grows else None

    def _store(self, path: str, start: int | None, content: bytes | Segment, info: FileInfo) -> None:
        target = self.folder / path
        target.parent.mkdir(0o755, parents=True, exist_ok=True)
        if isinstance(content, Segment):
            with content:
                detached_files.store(content.fd, target, 0o644)
        else:
            with open(target, "ab") if start else files.atomically(target) as file:
                file.write(content)
        os.utime(target, ns=(info.modified, info.modified))
        self._seen[path] = info

    def _pass_on_stops(self, infos: Iterable[str]) -> None:
        for path in (os.path.join(os.path.dirname(info), _STOP) for info in infos):
            with contextlib.suppress(FileNotFoundError):
                is_own = os.stat(self.folder / path).st_uid == os.getuid()
                if is_own and (content := (self.folder / path).read_bytes()) != self._stops.get(path):
                    self.call("write_private", path, content)
                    self._stops[path] = content

    def fetch(self, folder: Path, kind: str = "") -> None:
        """The heavy files of one run, or of the whole sweep. With `kind`, those whose path in a run begins so."""
        start = os.path.join(*folder.relative_to(self.folder).parts, kind)
        facts = self.facts if folder == self.folder else files.read_json(folder / "run.json")
        if self._settled & {(facts.get("id", ""), start), (self.facts.get("id", ""), "")}:
            return
        self.update(lambda path: path.startswith(start) or (kind != "result/value" and POOL in path.split("/")[:-1]))
        if facts.get("status") != "running":
            self._settled.add((facts.get("id", ""), start))
            if not start:
                self._note(is_whole=True)
                if not self.has_starter:
                    self.remove_outcome()

    def remove_outcome(self) -> None:
        call(self.cluster, "remove", [f"{self.name}/{detached_files.FOLDER}"])


def _is_heavy(path: str) -> bool:
    return path.endswith(".pt") or any(each in ("wandb", POOL) or each.startswith(SHARDS) for each in path.split("/"))


def of(folder: Path, facts: dict[str, Any]) -> Mirror | None:
    """None if the folder needs none. Raises if it does, and this kernel has not been given the cluster."""
    top, where = whereabouts.of(folder, facts) or (folder, None)
    if not isinstance(where, OnHost) or where.is_whole:
        return None
    if top not in _mirrors or _mirrors[top].name != where.name:
        raise RuntimeError(f"{top} is only a copy of a run on {where.host}. Open it with {where.advice(top)}.")
    return _mirrors[top]


def fetch(folder: Path, facts: dict[str, Any], kind: str = "") -> None:
    """Make sure that a folder has its heavy files, as in `Mirror.fetch`."""
    if (mirror := of(folder, facts)) is not None:
        try:
            mirror.fetch(folder, kind)
        except (StartError, NodeLost) as error:
            raise ConnectionError(f"The run's files are on {mirror.cluster.hosts[0]}: {error}") from None


def reconnect(folder: Path) -> None:
    """For the user's thread, which can ask for a password where the thread that follows the run cannot."""
    if (mirror := _mirrors.get(folder) or _mirrors.get(folder.parent)) is not None and mirror.is_cut_off:
        with contextlib.suppress(StartError), mirror.cluster._connected(1):  # the display says why not
            pass


def attach(cluster: SSHCluster, folder: Path) -> Mirror | None:
    """Bring the copy in this folder up to date, if it is one, and follow it while it runs."""
    facts = files.read_json(folder / "sweep.json") or files.read_json(folder / "run.json")
    top, where = whereabouts.of(folder, facts) or (folder, None)
    if not isinstance(where, OnHost) or where.is_whole:
        return None
    return _open(cluster, where.name, top)


def _open(cluster: SSHCluster, name: str, folder: Path) -> Mirror:
    mirror = _mirrors.get(folder)
    if mirror is None or (mirror.cluster, mirror.name) != (cluster, name):
        if not call(cluster, "listing", name).files:
            raise FileNotFoundError(f"{cluster.hosts[0]} has no run {name}. A run lives on its cluster's first host.")
        mirror = Mirror(cluster, name, folder)
    mirror.update()
    mirror.follow()
    return mirror


def attach_all(cluster: SSHCluster, parent: Path | None) -> list[Path]:
    """Update the copies of the first host's runs. With a `parent`, give them all, and make the missing ones there."""
    copies = []
    for name, origin in call(cluster, "runs").items():
        known = (files.read_json(Path(origin, info)) for info in _INFO_FILES)
        found = (whereabouts.of(Path(origin), facts) for facts in known if facts)
        is_there = any(each is not None and isinstance(each[1], OnHost) and each[1].name == name for each in found)
        if is_there:
            attach(cluster, Path(origin))
            copies.append(Path(origin))
        elif parent is not None:
            copies.append(folder := parent / name)
            attach(cluster, folder) if folder.exists() else _open(cluster, name, folder)
    return [] if parent is None else copies
