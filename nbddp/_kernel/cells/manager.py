"""This kernel's one session, started, replaced and ended as the cells ask."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from nbddp._kernel import options
from nbddp._kernel.capture.sending import notebook_lock
from nbddp._kernel.cells.cell_diff import Needs
from nbddp._kernel.cells.notebook_replica import CellInputs, NotebookReplica
from nbddp._kernel.cells.session import Session
from nbddp._kernel.gpus import free_gpus
from nbddp._kernel.returns import writeback
from nbddp._run import tracebacks
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.recording.folder_rules import check_folder
from nbddp._transfer.bulk import cache
from nbddp._transfer.state import code, slots


class Manager:
    """A launch in another thread may ask about the session, so that changes only under the notebook's lock."""

    def __init__(self) -> None:
        self.news: list[str] = []  # for the next cell to say
        self.folder = FolderOptions()  # that of the last cell; later cells go on in it
        self.bring: Callable[[str], None] = id  # type: ignore[assignment]  # pulls a variable; the magics set it
        self.store_shards: Callable[[], None] = lambda: None  # has the ranks write them to disk; set there too
        self._session: Session | None = None
        self._given: dict[str, Any] = {}  # the options that the last ranks were started with
        self._assigned: set[str] = set()  # by plain cells since the last tidying, even if to the same object
        # Rank 0's copy of each variable that differed between ranks that are gone, and whether they died.
        self._orphans: dict[str, tuple[Any, bool]] = {}

    def current(self) -> Session | None:
        """The live session, after noticing if it has died."""
        if self._session is not None and self._session.has_died():
            self.news.append(f"A rank died between cells. {self.end(died=True)}".strip())
        return self._session

    def watched_names(self) -> set[str]:
        """The variables for which assigning the very same object is a change."""
        session = self._session
        return {*self._orphans, *(() if session is None else session.replica.uneven())}

    def has_values_on_ranks(self) -> bool:
        return self._session is not None and bool(self._session.replica.on_ranks())

    def fetch(self, *names: str) -> None:
        """Bring whatever these variables lead to that is newer on the ranks."""
        try:
            while self._session is not None and (needed := self._session.replica.needed_by(names)):
                self.bring(needed[0])
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise

    def _fetch_all(self, session: Session) -> None:
        """Before the ranks are ended. Raises if something would be lost that the notebook could have had."""
        self._pull_all(session)
        if session.replica.meta.unsaved():
            self.store_shards()
            self._pull_all(session)  # where a variable under --keep has been written
        if unsaved := session.replica.meta.unsaved():
            raise RuntimeError(
                f"The ranks stay up, since ending them would lose {', '.join(unsaved)}. Free some disk space and "
                "try again, or drop it with `%ddp stop --discard`."
            )

    def _pull_all(self, session: Session) -> None:
        while waiting := session.replica.on_ranks():
            try:
                self.bring(waiting[0])
            except RuntimeError as error:
                if self._session is not session:
                    raise
                raise RuntimeError(
                    f"The ranks stay up, since ending them would lose {', '.join(waiting)}. {error}\nMake room and "
                    "try again, or save it from a %%ddp cell and drop it with `%ddp stop --discard`."
                ) from None

    def note_assigned(self, *names: str) -> None:
        self._assigned.update(names)

    def tidy(self) -> None:
        """After each cell: free what the notebook has replaced, here and on the ranks."""
        if self._session is not None:
            self._fetch_what_lost_its_name(self._session)
        with notebook_lock if self._orphans or self._session else contextlib.nullcontext():
            for name, (value, _) in list(self._orphans.items()):
                if name in self._assigned or code.namespace().get(name, self) is not value:
                    del self._orphans[name]
            if self._session is not None:
                self._session.tidy(self._assigned)
            self._assigned.clear()
        cache.of_launches.tidy()

    def _fetch_what_lost_its_name(self, session: Session) -> None:
        """After `model = None` the ranks will drop their model, while `learner.model` still has the older weights."""
        try:
            while dropped := session.replica.dropped_while_needed():
                self.bring(dropped[0])
        except RuntimeError as error:
            print(f"nbddp: What else holds the former {dropped[0]} keeps its older value. {error}", file=sys.stderr)

    def notes_for_a_launch(self) -> list[str]:
        session = self._session  # not `current`, which would take the messages of a cell that runs in another thread
        if session is None or session.ranks is None or not session.ranks.alive:
            return []
        on_cpu, on_gpu = (sum(sizes) / 2**30 for sizes in zip(*session.memory, strict=True))
        held = f"{on_gpu:.1f} GiB of GPU memory" if session.options.gpus else f"{on_cpu:.1f} GiB of memory"
        return [f"The %%ddp ranks are still up, and hold {held}. `%ddp stop` frees it."]

    def refuse_older_values(self, objects: Iterable[Any]) -> None:
        """For a launch, which may reach by another name what has a newer value on the ranks."""
        objects = () if self._session is None else list(objects)
        if self._session is not None and (names := self._session.replica.meta.unsaved(objects)):
            raise RuntimeError(
                f"This launch uses {names[0]}, whose weights are sharded on the %%ddp ranks. Run `%ddp stop` first: it "
                "writes them to disk, and the launch goes on from there."
            )
        if self._session is not None and (names := self._session.replica.newer_on_ranks(objects)):
            raise RuntimeError(
                f"This launch uses {names[0]}, whose newer value stayed on the %%ddp ranks. Choose one: "
                f"`%ddp pull {names[0]}` takes the ranks' value, and `%ddp push {names[0]}` the notebook's."
            )

    def idle_on(self, gpu: int) -> dict[int, int]:
        """The bytes that each live rank holds on one of the kernel's GPUs, by process id."""
        session = self._session
        if session is None or session.ranks is None or not session.options.cluster._is_this_machine:
            return {}
        gpus, pids = session.options.gpus or (), session.ranks.pids
        return {pids[rank]: session.memory[rank][1] for rank, own in enumerate(gpus) if own == gpu and rank in pids}

    def stop(self, *, discard: bool = False) -> str:
        """End the ranks, and say what went with them. Unless that is to be discarded, first bring what they have."""
        if not discard and (session := self.current()) is not None:
            self.tidy()
            self._fetch_all(session)
        self._given, self.folder = {}, FolderOptions()
        cache.of_launches.clear()
        said = "No ranks are up." if self.current() is None else f"The ranks have ended. {self.end(died=False)}"
        said, self.news = " ".join([*self.news, said]), []
        return said.strip()

    def end(self, *, died: bool) -> str:
        with notebook_lock:
            assert self._session is not None
            session, self._session = self._session, None
            session.close(gently=not died)
            namespace = code.namespace()
            lost, differed, with_equal_weights, outdated, wrapped = session.replica.close()
            # A model that was a wrapper would train on without DDP, which is as wrong as a stale value.
            orphans = (name for name in (*differed, *wrapped) if name in namespace)
            self._orphans.update({name: (namespace[name], died) for name in orphans})
        differed = [name for name in differed if name not in with_equal_weights]
        losses = (
            (lost, "Lost, since only the ranks had them"),
            (differed, "Lost except for rank 0's, since they differed between ranks"),
            (outdated, "Back at the notebook's older value"),
            (sorted(map(slots.shown, wrapped)), "Bare models now, so wrap them again"),
        )
        return " ".join(f"{what}: {', '.join(names)}." for names, what in losses if names)

    def resolve(self, given: dict[str, Any], *, fresh: bool) -> tuple[dict[str, Any], Options]:
        """Options that a cell leaves out stay as the last ranks had them, as far as they still fit."""
        kept = dict(self._given)
        if isinstance(given.get("devices"), list):
            kept.pop("nprocs", None)
        if isinstance(kept.get("devices"), list) and given.get("nprocs") not in (None, len(kept["devices"])):
            del kept["devices"]
        merged = {**kept, **given}
        wanted = options.resolve(**merged)
        session = self.current() if wanted.least_free and not fresh else None
        if session is None or not (own := session.options).claim:
            return merged, wanted
        on_own_gpus = dataclasses.replace(
            wanted, nprocs=own.nprocs, local_gpus=own.local_gpus, gpu_names=own.gpu_names, least_free=0
        )
        return merged, own if on_own_gpus == own and wanted.least_free <= own.nprocs <= wanted.nprocs else wanted

    @contextlib.contextmanager
    def session_for(
        self, given: dict[str, Any], wanted: Options, needs: Needs, folder: FolderOptions, *, fresh: bool
    ) -> Iterator[Session]:
        """One whose ranks have not started by the block's end is closed, and so keeps no claim on GPUs."""
        self.tidy()
        with notebook_lock:
            session = self.current()
            if session is not None and (fresh or session.options != wanted):
                check_folder(folder if fresh else self.folder_for(folder), is_cell=True)
                self._fetch_all(session)
                _check_before_restarting(needs)
                where = "on free GPUs" if wanted.least_free else wanted.where
                why = "as asked" if fresh else f"as the cell asks for other ones ({where})"
                self.news.append(f"Restarting the ranks, {why}. {self.end(died=False)}".strip())
        wanted = free_gpus.choose(wanted)  # only now, or the cell could wait for its own ranks
        with notebook_lock:
            self._given, self.folder = given, FolderOptions() if fresh else self.folder
            session = self._session = self._session or Session(wanted)
            session.remote_weights.store = self.store_shards
        try:
            yield session
        finally:
            if self._session is session and session.ranks is None:
                self.end(died=False)

    def folder_for(self, asked: FolderOptions) -> FolderOptions:
        return self.folder if asked == FolderOptions() else asked

    def adopt_orphans(self, inputs: CellInputs, needs: Needs) -> list[str]:
        """Gives the lines to show. Raises if the cell needs what each rank had its own of, and a rank died."""
        notes = list(inputs.notes)
        orphans = [name for name in inputs.changes.bindings if name in self._orphans and name not in needs.stores]
        if refused := [name for name in orphans if self._orphans[name][1]]:
            raise RuntimeError(
                f"Each rank had its own {', '.join(refused)}, and that was lost when a rank died. Run the cell that "
                f"made it again, or give all ranks the notebook's with `%ddp push {refused[0]}`."
            )
        if orphans:
            notes.append(f"All ranks get the notebook's {', '.join(orphans)}. The earlier ranks each had their own.")
        self.forget_orphans(*orphans, *needs.stores)
        return notes

    def forget_orphans(self, *names: str) -> None:
        for name in names:
            self._orphans.pop(name, None)


def _check_before_restarting(needs: Needs) -> None:
    """A cell that is refused must leave the old ranks up."""
    trial = NotebookReplica(1)
    trial.table.watch = False
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(trial.table.clear)
        refuse_spread(trial.diff(needs, push=True))  # which leaves the hidden variables alone


def refuse_spread(inputs: CellInputs) -> None:
    bindings = inputs.changes.bindings
    writeback.refuse_spread({name: each for name, each in bindings.items() if isinstance(each, nn.Module)})


cells = Manager()
