"""A job as the subject of a script: for the provenance that each run keeps, and for `export`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nbddp._cluster import fork_server
from nbddp._compat import cell_files
from nbddp._jobs.spec import Invocation, JobSpec, OnRanks
from nbddp._kernel.capture import rewrapping, sending
from nbddp._kernel.cells.cell_diff import Needs
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.cells.notebook_replica import CellInputs
from nbddp._kernel.returns import writeback
from nbddp._kernel.scripts import describing, script_folder
from nbddp._kernel.scripts.composing import Subject
from nbddp._protocol.messages import Surroundings
from nbddp._storage.provenance import Provenance, SweepProvenance
from nbddp._transfer.payload import CellCode, Payload
from nbddp._transfer.state import library_settings, settings, slots
from nbddp._transfer.table.entries import Survey
from nbddp._transfer.table.object_table import ObjectTable


def script_options(seed: int | None, *, auto: bool, independent: bool, **given: Any) -> dict[str, Any]:
    """Those of `run_script` that are not at their defaults."""
    is_limited = any(name in os.environ for name in fork_server.THREAD_VARIABLES)
    found = {"auto": auto, "independent": independent, **given, "threads": is_limited and torch.get_num_threads()}
    return {"seed": seed, **{name: value for name, value in found.items() if value}}


def _options_of(spec: JobSpec, seed: int) -> dict[str, Any]:
    ranks = spec.options
    given: dict[str, Any] = {"deterministic": ranks.deterministic, "timeout": ranks.timeout, "env": ranks.env}
    given["log_to"] = [each.kind for each in spec.log_to if each.by_name]
    return script_options(seed, auto=spec.auto, independent=spec.independent, **given)


def _subject(
    call: Invocation, table: ObjectTable, payload: Payload, survey: Survey, torchs: Any, others: Any
) -> Subject:
    subject = Subject(table, survey, payload.carried, payload.preamble, torchs, others)
    if "%%ddp" in call.roots:  # see `as_a_launch.py`
        subject.cell = "".join(cell_files.source(call.fn.__code__.co_filename) or ())
        to_wrap = [*payload.preamble.to_wrap, *rewrapping.sharded(survey.names, subject.cell)]
        subject.preamble = dataclasses.replace(payload.preamble, to_wrap=to_wrap)
    elif not isinstance(call.fn, OnRanks):
        subject.fn, subject.args, subject.kwargs = call.fn, call.args, call.kwargs
        subject.launcher = "spawn" if call.pass_rank else subject.launcher
    elif "trials" in call.roots:
        subject.fn, subject.trials = call.args[0], call.roots["trials"] or ()
    else:
        subject.fn, subject.args, subject.launcher = call.args[0], [call.roots["items"]], "parallel_map"
    return subject


def of_call(
    spec: JobSpec, table: ObjectTable, payload: Payload, survey: Survey, seed: int, around: Surroundings
) -> SweepProvenance:
    assert spec.call is not None
    subject = _subject(spec.call, table, payload, survey, around.torch_settings, around.library_settings)
    subject.options = _options_of(spec, seed)
    if isinstance(spec.call.fn, OnRanks) and "trials" in spec.call.roots:
        found = describing.of_sweep(subject)
        found.common = found.common.with_git(around.cwd)
        return found
    arguments = {path.rpartition(" -> ")[2]: each for path, each in spec.call.roots.items() if " -> " in path}
    provenance = describing.of_job(subject, {**_defaults(subject.fn, arguments), **arguments})
    may_start_later = spec.executor == "detached"
    return SweepProvenance(provenance.with_git(around.cwd) if may_start_later else provenance)


def _defaults(fn: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """So that `train()` and `train(lr=0.1)` differ only if that is not the default."""
    if not (getattr(fn, "__defaults__", None) or getattr(fn, "__kwdefaults__", None) or hasattr(fn, "keywords")):
        return {}
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty or each.name in given}
    return {}


def of_cell(
    spec: JobSpec, table: ObjectTable, inputs: CellInputs, cell: CellCode, needs: Needs, seed: int, around: Surroundings
) -> Provenance:
    found = inputs.changes.survey
    replaced = found.guesses.intersection(needs.stores).difference(needs.guesses)  # sent only in case a rank fails
    found = dataclasses.replace(found, guesses=found.guesses - replaced, of_modules=replaced)
    carried = {name: value for name, value in found.names.items() if name.startswith(slots.PREFIX)}
    to_wrap = [*rewrapping.attributes(entry.obj for entry in found.entries), *rewrapping.variables(found.names)]
    to_wrap += rewrapping.sharded(found.names, "".join(cell.source))
    preamble = dataclasses.replace(inputs.preamble, to_wrap=to_wrap) if to_wrap else inputs.preamble
    subject = Subject(table, found, carried, preamble, around.torch_settings, around.library_settings)
    subject.cell, subject.options = "".join(cell.source), _options_of(spec, seed)
    return describing.of_job(subject, {})


def export(call: Invocation, folder: Path, options: dict[str, Any], *, overwrite: bool) -> list[str]:
    """Write the folder, and give the notes for the user."""
    script_folder.check_folder(folder, overwrite=overwrite)
    if options["seed"] is None:
        with torch.random.fork_rng(devices=[]):  # so a launch that follows draws the same
            options["seed"] = int(torch.randint(2**31 - 1, (), device="cpu"))
    table, notes = ObjectTable(in_kernel=True, watch=False), list[str]()
    with contextlib.ExitStack() as afterwards, sending.notebook_lock:
        afterwards.callback(table.clear)
        try:
            payload, survey = sending.survey_call(table, call.fn, call.args, call.kwargs, call.roots, False, notes)
        except TypeError as error:
            raise TypeError(
                f"This cannot be exported, and nothing was written. The script gets what a launch would get, so make "
                f"the following inside the exported {'cell' if '%%ddp' in call.roots else 'function'}.\n{error}"
            ) from None
        writeback.refuse_spread(payload.models)
        cells.refuse_older_values(entry.obj for entry in table.entries())
        subject = _subject(call, table, payload, survey, settings.read(), library_settings.read())
        subject.options, subject.is_exported = options, True
        return [*notes, *script_folder.write(subject, folder, afterwards)]
