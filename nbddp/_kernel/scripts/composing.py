"""Writes the text of the script that would run a job."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._cluster import libraries
from nbddp._kernel.capture import user_modules
from nbddp._kernel.scripts import (
    cell_as_function,
    import_lines,
    job_modules,
    library_defaults,
    literals,
    sequencing,
    setting_lines,
)
from nbddp._kernel.scripts.contents import Contents, postpones_hints
from nbddp._kernel.scripts.import_lines import Import
from nbddp._kernel.scripts.script_items import Form, Item, Line
from nbddp._kernel.scripts.sequencing import Block, Sequencer
from nbddp._storage.provenance import Call
from nbddp._sync import source_scan
from nbddp._transfer.payload import Preamble
from nbddp._transfer.state import code, slots
from nbddp._transfer.state.slots import Slot
from nbddp._transfer.table.entries import Survey
from nbddp._transfer.table.object_table import ObjectTable

OWN_MODULES = "modules"  # the folder of the user's modules, if one of them is called train
_OF_THE_MACHINE = ("CUDA_VISIBLE_DEVICES",)
_SPLIT = "# isort: split\n"
# With these, code finds classes that it does not name. torch.load by itself loads none.
_FIND_CLASSES = frozenset(["pickle", "joblib", "dill", "weights_only", "__subclasses__"])


@dataclass
class Subject:
    """A job, and what it reaches as it is sent."""

    table: ObjectTable
    survey: Survey
    carried: Mapping[str, Any]  # by the name of a hidden variable
    preamble: Preamble
    torch_settings: Mapping[str, Any]
    library_settings: Mapping[tuple[str, str], bytes]
    fn: Any = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    trials: Sequence[Mapping[str, Any]] = ()  # of a sweep: more keywords
    cell: str | None = None  # in place of a function
    launcher: str = "run_script"
    options: dict[str, Any] = field(default_factory=dict)  # of the launcher
    is_exported: bool = False  # then the table is its own, and the values of the option `env` are written


def _imported_for_effects(subject: Subject) -> list[str]:
    """A stored object's library may get some of its methods from a submodule that no line of the job names."""
    found = list(subject.preamble.imports)
    if subject.preamble.submodules:
        classes = {type(entry.obj) for entry in subject.survey.entries}
        packages = {str(each.__module__).partition(".")[0] for each in classes}
        found += (each for each in subject.preamble.submodules if each.partition(".")[0] in packages)
    return list(dict.fromkeys(found))


class Script:
    def __init__(
        self, subject: Subject, files_of: Callable[[str], dict[str, str]], cleanup: contextlib.ExitStack
    ) -> None:
        """`files_of` lists a package of the user's. `cleanup` lets go of the notebook's objects."""
        self._subject, self._files_of, self._cleanup = subject, files_of, cleanup
        self._spare = subject.table if subject.is_exported else ObjectTable(in_kernel=True, watch=False)
        cleanup.callback(self._spare.clear)
        contents = self.contents = self._new_contents()
        self._cell = None if subject.cell is None else cell_as_function.read(subject.cell)
        self._effects = [Import(module, is_unused=True) for module in _imported_for_effects(subject)]
        self._early: dict[str, list[Line]] = {}  # by the user's module: what is set before others import it
        self._late: list[Line] = []

        self._main = contents.new_name("main") if self._cell is not None else ""
        function: list[str | Item] = [self._main] if self._cell is not None else contents.expression(subject.fn, "job")
        args = [contents.expression(each, "argument") for each in subject.args]
        kwargs = {name: contents.expression(each, name) for name, each in subject.kwargs.items()}
        trials = self._trials()
        self._add_variables()
        self.modules = self._add_carried()
        self._late += setting_lines.of_torch(contents, subject.torch_settings)
        self._late += setting_lines.of_libraries(contents, subject.library_settings, self.modules.installed)
        if "train" in self.modules.files:  # which is the script's own name, so the modules get a folder
            contents.imported("sys")
            contents.imported("pathlib:Path")
        wrapping = self._wrapping()
        modes, options = setting_lines.of_modes(contents, subject.preamble.modes), self._options()
        launcher = f"{contents.imported('nbddp')}.{subject.launcher}"

        order = Sequencer(contents, function[0])
        order.run()
        self.loads = order.loads

        def text(parts: list[str | Item]) -> str:
            return order.text_of(Line(parts))

        self.call = Call(
            launcher,
            text(function),
            list(map(text, args)),
            {name: text(each) for name, each in kwargs.items()},
            options,
            modes,
        )
        self.trials = [{name: text(each) for name, each in trial.items()} for trial in trials]
        blocks = [*self._imports(order), *order.blocks]
        blocks += (Block(order.text_of(line), "setting") for line in self._late)
        blocks += [Block(order.text_of(wrapping), "definition")] if wrapping is not None else []
        if self._cell is not None:
            blocks.append(
                Block(self._cell.function(self._main, {*contents.globals_read, *contents.variables}), "definition")
            )
        self.blocks = blocks
        self.title = (subject.cell and "%%ddp") or self.call.function
        self.head = sequencing.joined([Block(self._docstring(), "apart"), *blocks])

    def _new_contents(self) -> Contents:
        subject = self._subject
        contents = Contents(subject.table, subject.survey, self._spare, subject.options.get("env", ()))
        self._cleanup.callback(contents.clear)
        return contents

    def _trials(self) -> list[dict[str, list[str | Item]]]:
        known: dict[tuple[str, int], list[str | Item]] = {}
        for trial in self._subject.trials:
            for name, value in trial.items():
                if (name, id(value)) not in known:
                    known[name, id(value)] = self.contents.expression(value, name)
        return [{name: known[name, id(value)] for name, value in trial.items()} for trial in self._subject.trials]

    def _add_variables(self) -> None:
        contents, survey, cell = self.contents, self._subject.survey, self._cell
        for name in survey.names:
            if name not in survey.guesses and name not in survey.of_modules and not name.startswith(slots.PREFIX):
                contents.variable(name)
        self._looks_up_names = cell is not None and cell.looks_up_names
        self._looks_up_names |= not code.LOOKS_UP_NAMES.isdisjoint(contents.globals_read)
        wants_classes = not _FIND_CLASSES.isdisjoint([*contents.words, *(cell.words if cell else ())])
        for name in sorted(survey.guesses.difference(contents.variables)):
            is_a_class = issubclass(type(survey.names.get(name)), type)
            if self._looks_up_names or (wants_classes and is_a_class) or (cell is not None and name in cell.words):
                trial = self._new_contents()  # a mere guess must not make the script fail
                if trial.variable(name) and not trial.problems:
                    contents.variable(name)
        if cell is not None:
            contents.words |= cell.words
            if "display" in cell.words and "display" not in cell.stores:
                contents.variable("display")
            if cell.has_magics:
                contents.problems.append(
                    "The cell has a magic or a ! line in it, which only IPython can run. Write it in Python."
                )

    def _find_modules(self) -> job_modules.Modules:
        contents = self.contents
        named = [each.origin.module for each in contents.items if each.origin is not None]
        texts = [each.text for each in contents.items if "import " in each.text]
        texts += [self._subject.cell] if self._subject.cell and "import " in self._subject.cell else []
        inner = [name for text in texts for name in source_scan.packages_imported(text)]
        effects = [each.module for each in self._effects]
        return job_modules.imported_by(["nbddp", "torch", *named, *inner, *effects, *contents.modules], self._files_of)

    def _add_carried(self) -> job_modules.Modules:
        """What was set in a module of the user's counts only if the job imports that."""
        contents, pending = self.contents, dict(self._subject.carried)
        while True:
            modules = self._find_modules()
            homes = {name: getattr(Slot.named(name), "module", "") for name in pending}
            due = [name for name, home in homes.items() if home in modules.files or not user_modules.is_users(home)]
            if not due:
                return modules
            for name in due:
                value = pending.pop(name)
                if (slot := Slot.named(name)) is not None:
                    if not library_defaults.is_default(slot, value, self._subject.carried):
                        self._add_slot(slot, value)
                    continue
                parts = contents.expression(value, slots.shown(name).rpartition(".")[2])
                if name.startswith(slots.SETUP) and not any(
                    "rank_setup" in getattr(each, "text", "") for each in parts
                ):
                    self._late.append(Line([f"{contents.imported('nbddp')}.rank_setup(", *parts, ")"]))

    def _add_slot(self, slot: Slot, value: Any) -> None:
        line = setting_lines.of_slot(self.contents, slot, value)
        is_plain = all(isinstance(each, str) or each.form is Form.IMPORT for each in line.parts)
        is_early = (
            user_modules.is_users(slot.module) and is_plain and sum(isinstance(each, Item) for each in line.parts) == 1
        )
        (self._early.setdefault(slot.module, []) if is_early else self._late).append(line)

    def _wrapping(self) -> Line | None:
        """Wraps again what earlier cells' ranks had in DDP, and shards what they had sharded."""
        contents, parts = self.contents, list[str | Item]()
        names = [name for holder, name, _ in self._subject.preamble.to_wrap if holder is None]
        for holder, name, options in self._subject.preamble.to_wrap:
            if options is None:
                contents.problems.append(
                    f"An earlier cell sharded {name} in a way that a script cannot repeat. Shard it in this cell."
                )
                continue
            place: list[str | Item] = [name] if holder is None else contents.expression(holder, "holder")
            if holder is not None:
                place.append(
                    f"[{contents.literals.write(name, '')}]" if isinstance(holder, (dict, list)) else f".{name}"
                )
            more = [part for key, each in options.items() for part in (f", {key}=", *contents.expression(each, key))]
            parts += ["\n    ", *place, f" = {contents.imported('nbddp')}.prepare(", *place, *more, ")"]
        if not parts:
            return None
        heading = f"@{contents.imported('nbddp')}.rank_setup\ndef {contents.new_name('wrap_models')}():"
        return Line([heading + (f"\n    global {', '.join(names)}" if names else ""), *parts])

    def _options(self) -> dict[str, str]:
        contents, options = self.contents, dict(self._subject.options)
        env = options.pop("env", {})
        found = {name: contents.literals.write(value, name) for name, value in options.items()}
        if env and self._subject.is_exported:
            pairs = [f"{literals.quoted(name)}: {literals.quoted(value)}" for name, value in env.items()]
        else:
            pairs = [
                f"{literals.quoted(name)}: {contents.imported('os')}.environ[{literals.quoted(name)}]" for name in env
            ]
        return {**found, **({"env": literals.bracketed("{", pairs, "}", room=80)} if env else {})}

    def _imports(self, order: Sequencer) -> list[Block]:
        contents, found = self.contents, list[Import]()
        for item in contents.items:
            if item.origin is not None and (item.name in contents.words or self._looks_up_names):
                found += self._with_submodules(item, item.origin._replace(is_unused=item.name not in contents.words))
        found += (
            each
            for each in self._effects
            if not any(each.module == other.module and not other.member for other in found)
        )
        if postpones_hints() or any("__future__" in line for line in (self._cell.above if self._cell else ())):
            found.append(Import("__future__", "annotations"))
        # isort takes nbddp and the user's modules for others' or for one's own, by the folder that it runs in.
        ours = [each for each in found if each.module.partition(".")[0] == "nbddp"]
        own = [each for each in found if {each.module, each.module.partition(".")[0]} & self.modules.files.keys()]
        texts = import_lines.sorted_blocks(each for each in found if each not in (*ours, *own))
        texts += [_SPLIT * bool(texts) + each for each in import_lines.sorted_blocks(ours)]
        is_apart = "train" in self.modules.files
        if is_apart:
            path = f'{contents.imported("pathlib:Path")}(__file__).with_name("{OWN_MODULES}")'
            texts.append(f"{contents.imported('sys')}.path.insert(0, str({path}))")
        for module in sorted(self._early, key=list(user_modules.files()).index):
            lines = self._early[module]
            first = [each.origin for each in lines[0].parts if isinstance(each, Item) and each.origin in own]
            own = [each for each in own if each not in first]
            texts += (_SPLIT * (not is_apart) + each.line for each in first if each is not None)
            texts.append("\n".join(map(order.text_of, lines)))
            is_apart = True
        texts += (_SPLIT * (not is_apart) + each for each in import_lines.sorted_blocks(own))
        texts += (_SPLIT + line for line in (self._cell.above if self._cell else ()) if "__future__" not in line)
        return [Block(text, "apart") for text in texts]

    def _with_submodules(self, item: Item, origin: Import) -> list[Import]:
        """After `import xml.dom.minidom` the code names only `xml`."""
        if not issubclass(type(item.value), types.ModuleType):
            return [origin]
        past, package = self.contents.past, origin.module.partition(".")[0]
        inner = list(code.submodules(item.value, frozenset(self.contents.words)))
        if inner and (libraries.is_basic(package) or package in ("os", "nbddp")):  # these import most of theirs
            paths = [".".join(path) + "." for each in past.aliases.values() for path in each if path[0] == package]
            is_needed = (
                each for each in inner if each.count(".") > 1 and any(path.startswith(f"{each}.") for path in paths)
            )
            inner = [
                *(each for each in inner if each in past.bare_imports),
                *(each for each in is_needed if not each.startswith(("torch.nn.", "torch.utils.data"))),
            ]
        deepest = [each for each in inner if not any(other.startswith(f"{each}.") for other in inner)]
        is_the_package = origin == Import(package)
        more = [Import(each, is_unused=package not in self.contents.words) for each in deepest]
        return more if is_the_package and more else [origin, *more]

    def _docstring(self) -> str:
        contents = self.contents
        assigned = (key for chain, key in contents.past.items if chain[-1] == "environ" and key in os.environ)
        passed = self._subject.options.get("env", ())
        self.environment = sorted({*contents.environment, *assigned}.difference(passed, _OF_THE_MACHINE))
        what = "A notebook's cell" if self._cell is not None else f"A notebook's `{self.title}`"
        lines = [
            f'"""{what}, with all that it uses.',
            "",
            "    torchrun --nproc-per-node=N train.py [--run-dir FOLDER] [--resume]",
            "    python train.py  # as one process",
        ]
        if self.environment:
            lines += ["", f"Set these environment variables as the notebook had them: {', '.join(self.environment)}."]
        return "\n".join([*lines, '"""'])
