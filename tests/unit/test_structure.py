"""Rules about the source that no linter checks."""

import ast
import collections
import dataclasses
import inspect
import re

import pytest
from kernels import ROOT

from nbddp._run.description import Description
from nbddp._run.rank_status import RankStatus
from nbddp._run.result import Result
from nbddp._run.status import Status

PACKAGE = ROOT / "nbddp"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
CHANGING = {"append", "extend", "update", "pop", "clear", "setdefault"}


@pytest.mark.parametrize("folder", ["nbddp", "tests"])
def test_no_two_files_share_a_name_and_none_is_long(folder):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.name != "__init__.py"]
    counts = collections.Counter(path.name for path in paths)
    assert len(paths) > 50 and [name for name, count in counts.items() if count > 1] == []
    assert [path.name for path in paths if len(path.read_text().splitlines()) > 400] == []


def written(tree, methods):
    """The source of each thing that is assigned to, or changed by one of these methods."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in methods:
            yield ast.unparse(node.func)


def writers(owners, *classes):
    """The files that change an object of these classes, which the source always calls by one of the `owners`."""
    methods, fields = set(), set()
    for each in classes:
        for node in ast.parse(inspect.getsource(each)).body[0].body:
            if isinstance(node, ast.AnnAssign):
                fields.add(node.target.id)
            elif isinstance(node, ast.FunctionDef):
                own = {found[1] for text in written(node, CHANGING) if (found := re.match(r"self\.(\w+)", text))}
                fields |= own
                methods |= {node.name} if own else set()
    pattern = re.compile(rf"\b_?({owners})(\[\w+\])?\.({'|'.join(fields | methods)})\b")
    # The ranks have no job, and use these words for other things.
    names = (name for name in SOURCES if not name.startswith("_rank/") and re.search(owners, SOURCES[name]))
    return {name for name in names if any(map(pattern.search, written(ast.parse(SOURCES[name]), methods | CHANGING)))}


def test_only_a_replica_says_what_is_shared_and_where_a_value_is():
    def changing(pattern):
        found = (name for name in SOURCES if re.search(pattern, SOURCES[name]))
        return {name for name in found if not name.startswith("_transfer/table/")}

    assert changing(r"\.(shared|dirty)(, [\w.]+)* = |table\.agree\(") == {"_sync/replica.py"}
    assert changing(r"states\.(edit|forget|note_\w+|watch_versions)\(") == {"_kernel/cells/notebook_replica.py"}


def test_a_description_never_changes():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Description("train", "1 rank on the CPU", 1).size = 2


def test_only_the_supervisor_writes_a_status():
    found = writers("status|views?", Status, RankStatus)
    assert "_supervisor/listener.py" in found
    # A run that is read from its folder has no supervisor.
    assert {name for name in found if not name.startswith("_supervisor/")} == {"_kernel/folders/reading.py"}


def test_each_kind_of_job_has_one_writer_of_its_result():
    kinds = {
        "launch": "_kernel/returns/results.py",
        "cell": "_kernel/cells/exchange.py",
        "map": "_jobs/collectors.py",
        "stored": "_kernel/folders/folder_run.py",
    }
    assert writers("result", Result) == set(kinds.values())
