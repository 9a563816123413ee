"""The jobs of `%%ddp`: one cell after another, in a namespace that stays."""

from __future__ import annotations

import contextlib
import gc
import importlib
import itertools
import os
import traceback

import torch.distributed as dist

from nbddp._compat import cell_files
from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._rank import context, failure, imports, setup, usage
from nbddp._rank.auto import program
from nbddp._rank.display import publishing, rich_output
from nbddp._rank.distributed import ddp, recovery
from nbddp._rank.distributed.group import World
from nbddp._rank.jobs import placement, remote_values
from nbddp._rank.jobs.changes import ChangeReporter
from nbddp._rank.jobs.modules import Modules
from nbddp._rank.link import Link
from nbddp._rank.loop.training_loop import Loop
from nbddp._rank.patches.patch_prompts import Debugger
from nbddp._rank.sharded import meshes, optimizer_shards, parking, proxies, survival
from nbddp._rank.sharded.census import Census
from nbddp._sync.replica import Replica
from nbddp._transfer.bulk import offers
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.payload import CellCode
from nbddp._transfer.pickling import metric_states
from nbddp._transfer.state import code, slots
from nbddp._transfer.table import delta, kinds
from nbddp._transfer.table.entries import Entry, below, bytes_in, held_by
from nbddp._transfer.table.object_table import ObjectTable
from nbddp._transfer.table.pruning import Pruner


class Cells:
    def __init__(self, first: messages.Setup, table: ObjectTable, link: Link, loop: Loop, world: World) -> None:
        assert context.current is not None
        self._rank = context.current
        self._surroundings = first.surroundings
        self._fixed_env = set(first.env)
        self._table = proxies.table = table
        self._link = link
        self._models = loop.models
        self._world = world
        self._loop = loop
        self._failure: BaseException | None = None  # of the last cell, for the debugger
        self._replica = Replica(table)
        self._reporter = ChangeReporter(self._replica, link)
        self._modules = Modules(link)
        self._in_reach: list[Entry] = []
        self._reached: list[str] = []
        self._census: Census | None = None  # of the last cell, if any rank has shards

    def handle(self, message: messages.Order, fds: list[int]) -> None:
        match message:
            case messages.Forget(names, keys):
                self._forget(names, keys)
            case messages.RunCell():
                self._run(message, Segment(fds[0]))
            case messages.Collect():
                self._collect(message)
            case messages.Pull(name, steps):
                with self._turn_of(self._rank.rank):
                    self._reporter.pull(name, steps)
            case messages.HelpGather(rank):
                with self._turn_of(rank):
                    pass
            case messages.Settle(name):
                self._reporter.settle(name)
            case messages.Retract():
                self._reporter.retract()
            case messages.Describe():
                self._link.send(self._describe())
            case messages.Debug():
                self._debug()

    def _turn_of(self, rank: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._census is None else self._census.turn(rank)

    def _debug(self) -> None:
        if self._failure is not None:
            parking.unpark(alone=True)
            with self._link.reporting(), contextlib.suppress(EOFError):  # the kernel has said why
                Debugger(self._link).post_mortem(self._failure)
            parking.park(keeps_new_hooks=True)
        self._link.send(messages.Ended(True, {}))

    def _forget(self, names: list[str], keys: list[int]) -> None:
        for name in names:
            code.namespace().pop(name, None)
            self._reporter.forget(name)
        self._replica.unshare(keys)
        self._free()

    def _free(self, *, after_a_model: bool = False) -> None:
        if self._reporter.collect_garbage() or after_a_model:
            gc.collect()  # a model and its wrapper hold each other
            accelerator.empty_cache()

    def _run(self, message: messages.RunCell, segment: Segment) -> None:
        loaded = False
        if self._failure is not None:
            traceback.clear_frames(self._failure.__traceback__)  # now, without waiting for the garbage collector
            self._failure = None
        try:
            with self._link.reporting():
                with segment:
                    cell = self._load(message, segment)
                loaded = True
                if cell is not None:
                    self._execute(cell)
        except BaseException as error:
            if os.getpid() != self._rank.pid:
                raise
            failure.report(error, self._table, self._link, fatal=False)
            # Frames that filled the GPU would leave no room to recover in.
            if failure.user_frames(error) and not failure.is_out_of_memory(error):
                self._failure = error
            self._loop.check_last_step()
        ended = messages.Ended(loaded, self._world.collectives(), self._failure is not None)
        ended.has_shards, ended.has_group = bool(parking.outermost() or proxies.live()), dist.is_initialized()
        self._link.send(ended)

    def _load(self, message: messages.RunCell, segment: Segment) -> CellCode | None:
        optimizer_shards.steps.clear()
        self._table.round, self._reached, self._in_reach = message.round, [], []
        self._rank.job, self._rank.meetings, imports.watches = self._rank.job + 1, 0, True
        self._rank.seed = self._rank.seed if message.seed is None else message.seed
        publishing.showing = message.shows
        self._rank.journal.next_step.update(message.next_steps)
        if message.surroundings is not None:
            old, self._surroundings = self._surroundings, message.surroundings
            setup.follow(old, self._surroundings, self._fixed_env)
        for name in [name for name in code.namespace() if name.startswith(slots.PREFIX)] if message.has_code else ():
            if name not in message.reached:  # the notebook has taken it back
                del code.namespace()[name]
                self._reporter.forget(name)
        self._modules.follow_reloads()
        delivery = delta.unpack(self._table, segment, message.delta, gpu=self._rank.device)
        offers.loaded.clear()
        with placement.keeping_models_whole(delivery):
            delivery.apply()
        metric_states.all_ranks_count_all = delivery.value is not None and delivery.value.auto
        if self._rank.rank:
            metric_states.reset([*delivery.new[1], *(entry.obj for entry, _ in delivery.updates)], in_cells=True)
        self._reporter.accept(delivery)
        # What the cell can reach is looked at afterwards even if no variable leads to it any more.
        self._reached, self._in_reach = message.reached, below(self._replica.held(message.reached))
        if message.seed is not None:
            setup.seed()
        cell: CellCode | None = delivery.value
        return cell

    def _execute(self, cell: CellCode) -> None:
        cell_files.remember(cell.body.co_filename, cell.source)
        if self._rank.rank == 0 and (edited := imports.edited()):
            remedy = "Reload it in the notebook, and they do so too."
            self._link.send(messages.Note(f"The ranks hold an older {', '.join(edited)} than the disk. {remedy}"))
        rich_output.start_shell_for(cell.body, cell.last)
        used = (entry.obj for entry in self._in_reach if entry.kind is not kinds.BYTES)
        objects = itertools.chain([cell.body, cell.last], used)
        self._loop.expect(self._world, objects, is_cell=True, is_independent=cell.independent)
        pruner = Pruner(
            self._table,
            lambda: list(code.namespace().values()),
            optimizer_shards.proxies_on_devices,
            keeps_changed=True,
        )
        for note in parking.unpark():
            if self._rank.rank == 0:
                self._link.send(messages.Note(note))
        try:
            with self._loop.reclaimer.during(pruner, self._replica.let_go), self._loop.job():
                for name in cell.imports:
                    importlib.import_module(name)
                if not dist.is_initialized():  # an earlier cell destroyed the group
                    self._world.start()
                self._modules.prepare(cell.preamble, code.namespace())
                for entry in self._in_reach:
                    if entry.kind is kinds.WRAPPER and entry.obj in ddp.live() and ddp.spans_all_ranks(entry.obj):
                        ddp.refit(entry.obj)
                as_one = program.as_one(self._link, self._loop.timer, cell.streams)
                with as_one if cell.auto else contextlib.nullcontext():
                    exec(cell.body, code.namespace())
                    result = None if cell.last is None else eval(cell.last, code.namespace())
                if cell.last is not None:
                    rich_output.show_result(result)
        finally:
            rich_output.show_figures()

    def _collect(self, message: messages.Collect) -> None:
        objects, self._in_reach = [entry.obj for entry in self._in_reach if entry.obj is not None], []
        self._reporter.kept = message.keep
        self._modules.note_changes()
        notes: list[str] = []
        if message.regroup:
            self._world.replace()
            meshes.reconnect()
        flaw = self._park(message, notes) if message.has_shards else None
        self._census = self._census if message.has_shards else None
        if message.recover:
            survey = self._reporter.survey(objects, self._reached)
            for entry in survey.entries:
                (recovery.clear_half_step if message.stopped else recovery.forget_scaling)(entry.obj)
            del survey
        if message.recover and dist.is_initialized():
            known = {entry.key: entry.obj for entry in self._table.entries()}
            objects += recovery.make_replicas_equal(known, message.source, self._link.still_working)
            del known
        if message.regroup:
            notes += recovery.name_stale_holders(self._table)
        with self._turn_of(0):
            self._reporter.report(
                objects, self._reached, self._models, notes, why_no_weights=flaw, lists_stored=message.stores
            )
        # A model that the cell trained or pruned, and that no variable holds, is in no entry that could be collected.
        dropped = self._loop.reclaimer.has_let_go or not all(map(self._table.entry_of, self._models.trained))
        self._models.reset()
        del objects
        self._free(after_a_model=dropped and self._rank.device != accelerator.CPU)

    def _park(self, message: messages.Collect, notes: list[str]) -> str | None:
        """Make the sharded models ready to be surveyed. Gives the reason if their shards are not of one step."""
        flaw = message.why_shards_disagree
        if message.recover:
            self._loop.reset()  # or a step that is made up for would be stopped
            flaw = None if survival.recover(catches_up=message.may_catch_up) else flaw
        if message.brings or message.stores:
            self._reached = list(self._replica)
        if message.brings:
            wanted = remote_values.shards_in(self._table.survey((), message.brings).entries).values()
            notes += parking.unpark()
            for shard in wanted:
                shard.is_remote = False
        parking.park(keeps_new_hooks=True)
        self._census = Census(self._link.still_working, is_sound=flaw is None)
        if message.stores:
            try:
                self._census.store(lambda shard: shard.is_remote and shard.stored is None, "scratch")
            except OSError as error:
                notes.append(f"The sharded weights could not be written to disk: {error}")
        if flaw is None or not (
            names := [name for model, name in self._models.trained.items() if model in parking.outermost()]
        ):
            return None
        notes.append(
            f"The sharded weights of {', '.join(names)} were not brought back, since {flaw}. The next cell trains on "
            "them even so, and `%ddp pull` brings them as they are."
        )
        return flaw

    def _describe(self) -> messages.Description:
        variables = []
        for name in self._replica:
            value = code.namespace().get(name)
            held = held_by(self._replica.held([name]))
            size = bytes_in(held)
            if not isinstance(value, type(os)) and not name.startswith(slots.PREFIX):
                variables.append((name, type(value).__name__, size))
        return messages.Description(os.getpid(), str(self._rank.device), usage.memory(), variables)
