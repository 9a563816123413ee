"""What differs between runs, in their values and in their code."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from nbddp._storage.provenance import Provenance

if TYPE_CHECKING:
    from nbddp._run.run import Run

_MOST_ROWS = 60
_COLOURS = {"+": "#2da44e", "-": "#e5534b", "@": "#2f81f7"}


def _provenance(run: Run) -> Provenance:
    return run._job.control.provenance(run._job)


def _differing(rows: Sequence[dict[str, Any] | None]) -> dict[str, list[Any]]:
    """By name, each row's value. A row that is None counts as unknown."""
    known = [row for row in rows if row is not None]
    names = dict.fromkeys(name for row in known for name in row)
    differing = (name for name in names if len({repr(row.get(name, names)) for row in known}) > 1)
    return {name: [None if row is None else row.get(name) for row in rows] for name in differing}


def _values(run: Run, provenance: Provenance) -> dict[str, Any] | None:
    if not provenance.source:
        return None
    arguments = provenance.arguments or run.params  # a study's trial gets its values as it runs
    return {
        **arguments,
        **{f"{name} (global)" if name in arguments else name: each for name, each in provenance.variables.items()},
    }


def columns(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, the arguments and the variables in which the runs differ."""
    found = _differing([_values(run, _provenance(run)) for run in runs])
    return [{name: values[at] for name, values in found.items()} for at in range(len(runs))]


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between runs. It shows as a table and a patch, and is false if nothing does.

    values: by name, each run's argument or variable. Also the seed, the number of ranks, versions, and git's state.
    code: by the name of a function, a class or a module, a unified diff of its versions.
    without_source: the places of the runs that have no source, whose code is left out.
    """

    values: dict[str, list[Any]]
    code: dict[str, str]
    without_source: list[int]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Diff:
        all_of = [_provenance(run) for run in runs]
        given = [_values(run, each) or run.params or None for run, each in zip(runs, all_of, strict=True)]
        launched = [{"(seed)": run.seed, "(ranks)": run._job.description.size} for run in runs]
        around = [_surroundings(each) if each.source else None for each in all_of]
        in_all = set.intersection(
            *(set(each) for each in around if each is not None), {name for each in around for name in each or ()}
        )
        versions = {name: values for name, values in _differing(around).items() if name in in_all}
        with_source = {at: each.definitions for at, each in enumerate(all_of) if each.source}
        names = dict.fromkeys(name for each in with_source.values() for name in each)
        patches = {name: _patch(name, {at: each.get(name, "") for at, each in with_source.items()}) for name in names}
        return cls(
            {**_differing(given), **_differing(launched), **versions},
            {name: patch for name, patch in patches.items() if patch},
            [at for at in range(len(runs)) if at not in with_source],
        )

    def __bool__(self) -> bool:
        return bool(self.values or self.code)

    def _table(self) -> list[list[str]]:
        rows = [
            [str(at), *("" if each is None else str(each) for each in row)]
            for at, row in enumerate(zip(*self.values.values(), strict=True))
        ]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["..."] * len(rows[0])]
        return [["run", *self.values], *rows] if rows else []

    def _remarks(self) -> list[str]:
        remarks = [] if self.values else ["No values differ."]
        if self.without_source:
            remarks.append(
                f"No source was recorded for {_name_runs(self.without_source)}, so its code is not compared."
            )
        return remarks if self.code or self.without_source else [*remarks, "The code is the same."]

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n\n".join(filter(None, [table, *self.code.values(), " ".join(self._remarks())]))

    def _repr_html_(self) -> str:
        cells = (
            [f'<{tag} style="text-align: left">{escape(each)}</{tag}>' for each in row]
            for at, row in enumerate(self._table())
            for tag in ["td" if at else "th"]
        )
        table = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
        lines = "\n\n".join(self.code.values()).splitlines()
        patch = "\n".join(
            f'<span style="color: {_COLOURS.get(line[:1], "inherit")}">{escape(line)}</span>' for line in lines
        )
        parts = [
            table and f"<table>{table}</table>",
            patch and f"<pre>{patch}</pre>",
            escape(" ".join(self._remarks())),
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(parts)}</div>'


def _surroundings(provenance: Provenance) -> dict[str, Any]:
    git = {f"(git {name})": each for name, each in (provenance.git or {}).items()}
    return {"(python)": provenance.python, **{f"({name})": each for name, each in provenance.packages.items()}, **git}


def _patch(name: str, texts: dict[int, str]) -> str:
    """Each further version against the first run's."""
    versions: dict[str, list[int]] = {}
    for at, text in texts.items():
        versions.setdefault(text, []).append(at)
    first, *others = versions
    labels = {text: f"{name} in {_name_runs(places)}" for text, places in versions.items()}
    patches = (
        difflib.unified_diff(first.splitlines(), each.splitlines(), labels[first], labels[each], lineterm="")
        for each in others
    )
    return "\n".join(line for patch in patches for line in patch)


def _name_runs(places: list[int]) -> str:
    listed = ", ".join(map(str, places[:8])) + (f" and {len(places) - 8} more" if len(places) > 8 else "")
    return f"run{'s' if len(places) > 1 else ''} {listed}"
