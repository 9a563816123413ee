"""Puts a script's constants, definitions and loads in an order in which each finds what it needs.

That is the notebook's own order where it can be. A name may stand for several values in turn, as when a model is of an
older version of its class. The value that loses the name first gets another.
"""

from __future__ import annotations

from typing import NamedTuple

from nbddp._kernel.scripts import literals
from nbddp._kernel.scripts.contents import Contents
from nbddp._kernel.scripts.script_items import Form, Item, Line
from nbddp._transfer.state import code

OBJECTS = "objects.bin"


class Block(NamedTuple):
    text: str
    kind: str  # neighbours of one kind have no blank line between them, and a "definition" has two


class Load(NamedTuple):
    """One part of the objects' file."""

    items: list[Item]
    names: dict[Item, str]  # of all that is defined by then


class Sequencer:
    def __init__(self, contents: Contents, last: object) -> None:
        """`last` is the item of the job's function."""
        self.blocks: list[Block] = []
        self.loads: list[Load] = []
        self._contents, self._last = contents, last
        self._names: dict[Item, str] = {}  # of the items that are done
        self._bound: dict[str, Item] = {}
        self._stand_ins: dict[Item, Item] = {}  # for stored items that are yet to be loaded
        self._corrections = list(contents.corrections)
        self._ignores_calls = False

    def run(self) -> None:
        contents = self._contents
        while pending := self._pending():
            typed = [each for each in pending if each.form is not Form.STORED]
            if self._write_what_is_ready(typed):
                continue
            if ready := [each for each in pending if each.form is Form.STORED and self._is_ready(each)]:
                self._load(ready)
            elif not self._break_a_circle(typed):
                names = ", ".join(dict.fromkeys(each.name for each in typed))
                contents.problems.append(
                    f"{names} cannot be defined before the objects that they use are loaded, and those need them in "
                    "turn. Move that use into a function's body."
                )
                self._write(typed[0]) if typed else self._load(pending)
        for name, item in contents.variables.items():
            self._bind(name, item)

    def _pending(self) -> list[Item]:
        """In the notebook's order, but with older versions first and the job's function last."""
        current = self._contents.variables
        for item in self._contents.items:
            if item.form is Form.IMPORT and item not in self._names:
                self._names[item], self._bound[item.name] = item.name, item
        places = {name: at for at, name in enumerate(filter(current.__contains__, code.namespace().copy()))}
        for name in reversed(places):  # of several names, the first
            if current[name].form is Form.STORED and current[name] not in self._names:
                current[name].name = name

        def place(item: Item) -> tuple[int, int, int]:
            is_older = any(current.get(each.name, each) is not each for each in (item, *item.needs.values()))
            group = 2 if item is self._last else 0 if is_older and item.form is Form.DEFINITION else 1
            return item.form.value, group, places.get(item.name, len(places))

        return sorted((each for each in self._contents.items if each not in self._names), key=place)

    def _write_what_is_ready(self, typed: list[Item]) -> bool:
        # An outdated constant stands right above the definition that needs it.
        outdated = {each for item in typed for each in item.needs.values() if self._is_outdated(each)}
        waiting, count = [each for each in typed if each not in outdated], len(self._names)
        while (item := next(filter(self._is_ready, waiting), None)) is not None:
            self._write(item)
            waiting = [each for each in waiting if each not in self._names]
        return len(self._names) > count

    def _is_outdated(self, item: Item) -> bool:
        return item.form is Form.CONSTANT and not item.needs and self._contents.variables.get(item.name) is not item

    def _is_done(self, item: Item) -> bool:
        return self._stand_ins.get(item, item) in self._names or self._is_outdated(item)

    def _is_ready(self, item: Item) -> bool:
        wished = () if self._ignores_calls else self._read_by_calls(item).values()
        return all(each in self._names for each in item.holds) and all(
            self._is_done(each) or each is item for each in (*item.needs.values(), *wished)
        )

    def _read_by_calls(self, item: Item) -> dict[str, Item]:
        """The variables of the code that may run as it is defined or loaded. Some may be read only later."""
        found: dict[str, Item] = {}
        pending = list(item.may_run)
        for each in pending:
            for name in each.reads:
                if name not in found and name != item.name:
                    found[name] = self._contents.variables[name]
                    pending.append(found[name])
            pending += (inner for inner in (*each.holds, *each.needs.values()) if inner not in pending)
        return found

    def _break_a_circle(self, typed: list[Item]) -> bool:
        for item in typed:
            for wanted in (*item.needs.values(), *self._read_by_calls(item).values()):
                is_filled_by_it = wanted.form is Form.STORED and item in wanted.holds and wanted not in self._stand_ins
                is_a_registry = wanted in item.needs.values() or literals.is_mutable(wanted.value)
                if is_filled_by_it and is_a_registry and (first := self._contents.provisional(wanted)) is not None:
                    self._stand_ins[wanted] = first
                    return True
        was_ignoring, self._ignores_calls = self._ignores_calls, True
        return not was_ignoring

    def _prepare_for(self, item: Item) -> None:
        wished = {name: each for name, each in self._read_by_calls(item).items() if self._is_done(each)}
        for name, each in {**wished, **item.needs}.items():
            each = each if each in self._names else self._stand_ins.get(each, each)
            if each not in self._names and self._is_outdated(each):
                self._write(each)
            elif each in self._names:
                self._bind(name, each)

    def _write(self, item: Item) -> None:
        self._prepare_for(item)
        self._take(item.name, item)
        is_compound = item.form is Form.DEFINITION and ("def " in item.text or "class " in item.text)
        self.blocks.append(Block(item.text, "definition" if is_compound else "constant"))
        self._correct()

    def _load(self, items: list[Item]) -> None:
        for item in items:
            self._prepare_for(item)
        for item in items:
            self._free(item.name)
        self.loads.append(
            Load(items, {each: name for each, name in self._names.items() if self._bound.get(name) is each})
        )
        for item in items:
            self._take(item.name, item)
        contents, names = self._contents, [each.name for each in items]
        targets = literals.bracketed("(", names, ")", room=60, is_tuple=True)
        targets = targets[1:-1] if len(names) > 1 and "\n" not in targets else targets
        arguments = [f'{contents.imported("pathlib:Path")}(__file__).with_name("{OBJECTS}")', "globals()"]
        arguments += [f"part={len(self.loads) - 1}"] if len(self.loads) > 1 else []
        call = f"{contents.imported('nbddp')}.load_objects({', '.join(arguments)})"
        self.blocks.append(Block(f"{targets} = {call}", "load"))
        self._correct()

    def _correct(self) -> None:
        for pair in list(self._corrections):
            if all(each in self._names for each in pair[1].parts if isinstance(each, Item)):
                self._corrections.remove(pair)
                self.blocks.append(Block(self.text_of(pair[1]), "assignment"))

    def text_of(self, line: Line) -> str:
        return "".join(each if isinstance(each, str) else self._names[each] for each in line.parts)

    def _free(self, name: str) -> None:
        """Give the value that has this name another, since it may still be needed."""
        holder = self._bound.get(name)
        if holder is None or self._names[holder] != name or holder in self._stand_ins.values():
            return
        if holder.form is not Form.CONSTANT or literals.is_mutable(holder.value) or holder.needs:
            other = self._names[holder] = self._contents.new_name(name)
            self._bound[other] = holder
            self.blocks.append(Block(f"{other} = {name}  # this version, since the name is used again", "assignment"))
        del self._bound[name]

    def _take(self, name: str, item: Item) -> None:
        self._free(name)
        self._names[item], self._bound[name] = name, item

    def _bind(self, name: str, item: Item) -> None:
        if self._bound.get(name) is item or item not in self._names:
            return
        self._free(name)
        has_a_name = self._bound.get(self._names[item]) is item
        self.blocks.append(Block(f"{name} = {self._names[item]}" if has_a_name else item.text, "assignment"))
        self._bound[name] = item


def joined(blocks: list[Block]) -> str:
    text = ""
    for before, block in zip([None, *blocks], blocks, strict=False):
        if before is not None:
            kinds = {before.kind, block.kind}
            text += "\n\n\n" if "definition" in kinds else "\n" if len(kinds) == 1 and "apart" not in kinds else "\n\n"
        text += block.text
    return f"{text}\n"
