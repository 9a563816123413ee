"""Runs a notebook that is written as a Python file, so that ruff can read it.

A line that starts with `# %%` begins a cell. The rest of that line may have, in this order:

    raises NAME     the cell must end with this error
    %%ddp ...       the cell's first line, which may be any magic

Each cell finds what the one before it showed in `SHOWN`, and nbddp's own lines in `NOTES`.
"""

import re

import pytest


def each_in(folder, **marks):
    """Parametrizes `path`. A keyword gives the marks of the file of that name."""
    paths = sorted(folder.glob("*.py"))
    assert paths and marks.keys() <= {path.stem for path in paths}
    return pytest.mark.parametrize("path", [pytest.param(p, id=p.stem, marks=marks.get(p.stem, ())) for p in paths])


def run(kernel, path):
    _, *parts = re.split(r"^# %%(?: raises (\w+))? *(.*)\n", path.read_text(), flags=re.MULTILINE)
    assert parts, "it has no cell"
    for error, magic, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        source = f"{magic}\n{body}"
        cell = kernel.fail(source, error) if error else kernel.run(source)
        texts = [cell.stdout, cell.stderr, *(each.get("text/plain", "") for each in cell.displays)]
        shown = "\n".join([*texts, cell.result or "", cell.traceback if error else ""])
        kernel.client.execute(f"SHOWN, NOTES = {shown!r}, {cell.notes!r}", silent=True, store_history=False)
        kernel.client.get_shell_msg(timeout=60)
