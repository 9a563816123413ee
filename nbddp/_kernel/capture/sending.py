"""Gathers what a function needs from the notebook, and refuses what cannot be sent."""

from __future__ import annotations

import pickle
import re
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils import data

from nbddp._kernel.capture import carried, rewrapping, stale_ids
from nbddp._sync.placeholder import Placeholder, explanation
from nbddp._sync.replica import ChangeSet, Replica
from nbddp._transfer.bulk import cache
from nbddp._transfer.memory.segment import Span
from nbddp._transfer.payload import Payload, Preamble
from nbddp._transfer.pickling import reducers, wrappers
from nbddp._transfer.state import code, slots
from nbddp._transfer.state.modes import Modes
from nbddp._transfer.table import kinds, paths
from nbddp._transfer.table.delta import Outbox
from nbddp._transfer.table.entries import Entry, Survey, held_by
from nbddp._transfer.table.object_table import ObjectTable

_NO_COMPANIONS = (nn.Module, data.DataLoader, data.Dataset, data.Sampler)  # asking for a loader's state may start it
_GENERATORS = frozenset(["torch.Generator", "numpy.Generator", "numpy.RandomState", "random.Random"])
_UNPICKLERS = frozenset(["torch", "pickle", "joblib", "dill"])

# Held while the notebook's objects are read or updated, so that no thread's launch sends half of another's update.
notebook_lock = threading.RLock()


def survey_call(
    table: ObjectTable,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    roots: dict[str, Any],
    bring_back: bool | Sequence[str],
    notes: list[str],
) -> tuple[Payload, Survey]:
    """Find all that a call reaches: what a launch sends, and what an export writes."""
    table.cache = cache.of_launches
    table.cache.tidy()
    survey = table.survey(roots.values())
    refuse_unsendable(table, roots, survey.entries)
    strings = [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
    add_names_looked_up(table, survey, (), strings)

    own = set(survey.names)
    hidden = carried.with_all_they_share(table, survey, notes)
    survey.of_modules = survey.names.keys() - own
    roots = {**roots, **{slots.shown(name): value for name, value in hidden.items()}}
    refuse_unsendable(table, roots, survey.entries)
    notes += stale_ids.notes(table, survey, roots)
    stateful = [entry for entry in survey.entries if _is_stateful(entry)]
    tops = table.entries_of(wrappers.not_submodules([each.obj for each in stateful if isinstance(each.obj, nn.Module)]))
    models: dict[str, nn.Module] = {}
    for entry, path in paths.paths_to(table, {**roots, **survey.names}, tops).items():
        name = paths.variable_in(path)
        models[name if name not in models else f"{name}_{len(models)}"] = wrappers.unwrap(entry.obj)

    to_wrap = [*rewrapping.attributes(entry.obj for entry in survey.entries), *rewrapping.variables(survey.names)]
    preamble, brought = (
        Preamble(carried.imports(), to_wrap, submodules=carried.submodules(), modes=Modes.current()),
        _to_bring_back(bring_back, survey, roots),
    )
    owned = set(held_by(stateful))
    loose = [each for each in survey.entries if each.kind is kinds.DENSE and each not in owned and _is_trainable(each)]
    updated = [entry.obj for entry in (*stateful, *loose, *_generators_of_data(survey))]
    beside = [entry for entry in (*stateful, *loose) if not isinstance(entry.obj, _NO_COMPANIONS)]
    found = paths.paths_to(table, {**roots, **survey.names}, beside)
    companions = {paths.variable_in(path): entry.obj for entry, path in found.items()}
    payload = Payload(fn, tuple(args), dict(kwargs), roots, updated, models, companions, hidden, preamble, brought)
    return payload, survey


def variables_reached(obj: Any) -> set[str]:
    """The variables that would be sent with an object. Guesses count only for code that looks names up."""
    table = ObjectTable(in_kernel=True, watch=False)
    table.cache = cache.of_launches  # so a data set that was just sent is not read again
    try:
        survey = table.survey([obj])
        functions = (entry.obj for entry in survey.entries if code.is_notebooks_function(entry.obj))
        if any(not code.LOOKS_UP_NAMES.isdisjoint(code.uses(each.__code__).reads) for each in functions):
            add_names_looked_up(table, survey, (), [])
        return set(survey.names)
    finally:
        table.clear()


def pack_call(outbox: Outbox, table: ObjectTable, payload: Payload, survey: Survey) -> Span:
    outbox.expect({**payload.roots, **survey.names}, survey.entries)
    span = pack(outbox, payload, bindings=survey.names, new=survey.entries)
    cache.of_launches.offer(outbox.tokens)
    Replica(table).commit(ChangeSet(survey, new=survey.entries))
    return span


def _to_bring_back(asked: bool | Sequence[str], survey: Survey, roots: Mapping[str, Any]) -> dict[str, Any]:
    if asked is False:
        return {}
    functions = (entry.obj for entry in survey.entries if code.is_notebooks_function(entry.obj))
    known = {**dict.fromkeys(name for each in functions for name in code.uses(each.__code__).writes), **survey.names}
    if asked is True:
        return {**known, **{f"({name})": value for name, value in roots.items()}}
    found = {name: known[name] for name in asked if name in known}
    for name in asked:
        given = [value for path, value in roots.items() if paths.variable_in(path) == name and " -> " in path]
        given += (each for each in roots.values() if each is code.namespace().get(name, roots))
        found.update({f"({name})": given[0]} if given else {})
        if name not in found and not given:
            raise ValueError(f"bring_back names {name!r}, which is no variable or argument that the function uses.")
    return found


def _is_stateful(entry: Entry) -> bool:
    return entry.kind is not kinds.CLASS and kinds.is_stateful(type(entry.obj))


def _generators_of_data(survey: Survey) -> list[Entry]:
    """Left as they were, they would give the next launch the same shuffles and augmentations."""
    sorts = data.DataLoader, data.Sampler, data.Dataset
    held = (each for entry in survey.entries if issubclass(type(entry.obj), sorts) for each in entry.children)
    return [each for each in dict.fromkeys(held) if _name_of(type(each.obj)) in _GENERATORS]


def _name_of(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _is_trainable(entry: Entry) -> bool:
    """Such as a temperature or a prompt's embedding, which is in no model."""
    return bool(entry.obj.requires_grad and entry.obj.is_leaf)


def pack(outbox: Outbox, value: Any, **parts: Any) -> Span:
    try:
        return outbox.pack(value, **parts)
    except pickle.PicklingError as error:
        if isinstance(error.__cause__, RecursionError):
            raise ValueError(
                "Something that the ranks need is nested too deeply to be sent, as a long linked list is. "
                "Flatten it, or build it on the ranks."
            ) from None
        raise


def refuse_unsendable(table: ObjectTable, roots: Mapping[str, Any], entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.error is None:
            continue
        if type(entry.obj) is Placeholder:
            raise TypeError(f"Cannot send a placeholder to the ranks: {explanation(entry.obj)}")
        if reducers.lineage(type(entry.error.culprit)) & reducers.KNOW_THEIR_RANK:
            advice = _where_to_move(entry.error.culprit)
        elif paths.is_one_shot(entry):
            advice = "An iterator cannot be copied: make it on the ranks, or turn it into a list."
        else:
            advice = (
                "Create it in the code that runs on the ranks, so that each has its own, and keep it out of "
                "the objects that this code uses (a class can leave it out in `__getstate__`)."
            )
        raise TypeError(f"Cannot send this to the ranks: {paths.explain(table, roots, entry)}\n{advice}")


def _where_to_move(culprit: Any) -> str:
    name = type(culprit).__name__
    made_by = "Accelerator" if type(culprit).__module__.startswith("accelerate") and name != "PartialState" else name
    made_by = "Fabric" if "Strategy" in name else made_by
    cells = code.namespace().get("In")
    found = [
        f"`{line.strip()}` (Cell In[{number}], line {at})"
        for number, cell in enumerate(cells if isinstance(cells, list) else ())
        if "run_cell_magic('ddp'" not in cell
        for at, line in enumerate(cell.splitlines(), 1)
        if re.match(rf"(\S.*)?\b{made_by}\(", line)  # not indented, so not in a function
    ]
    return (
        f"It was set up for the kernel's one process, and each rank would train alone. Move "
        f"{found[-1] if found else f'the line that makes the {made_by}'} into the function or the %%ddp cell, with the "
        "lines that use it."
    )


def add_names_looked_up(
    table: ObjectTable, survey: Survey, cell: Iterable[types.CodeType], strings: list[str], guesses: Iterable[str] = ()
) -> None:
    """Add what code may ask for without spelling it out, as `globals()[name]`, `torch.load` and `__subclasses__` do.

    That is a guess, so whatever cannot be sent is left out and not refused.
    """
    namespace = code.namespace()
    functions = [entry.obj for entry in survey.entries if entry.kind is kinds.FUNCTION]
    wanted = list(guesses)
    for function in filter(code.is_notebooks_function, functions):
        # A rank that skips the assignment keeps the value.
        wanted += code.uses(function.__code__).writes if cell else ()
    for each in (*cell, *(function.__code__ for function in functions if function.__globals__ is namespace)):
        used = code.uses(each)
        by_name = not code.LOOKS_UP_NAMES.isdisjoint(used.reads)
        unpickles = "load" in used.words and not _UNPICKLERS.isdisjoint(used.words)
        if by_name or unpickles or "__subclasses__" in used.words:
            sorts = (type, types.FunctionType) if by_name else (type,)
            variables = namespace.copy().items()  # the cell goes on beside a launch from a thread
            wanted += (name for name, value in variables if issubclass(type(value), sorts) and name[0] != "_")
        if by_name:
            wanted += (*sorted(used.strings), *strings)
    for name in dict.fromkeys(wanted):
        if name in namespace and name not in survey.names and not name.startswith("__"):
            extra = table.survey(names=[name])
            if all(entry.error is None or (cell and type(entry.obj) is Placeholder) for entry in extra.entries):
                survey.guesses |= extra.names.keys() - survey.names.keys()
                survey.merge(extra)
