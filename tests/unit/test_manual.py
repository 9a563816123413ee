"""What the manual quotes of the source is there."""

import ast
import re

from kernels import ROOT

PACKAGE = ROOT / "nbddp"


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`(?!nbddp/`)(\w[\w/]*(?:/|\.py))`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 40 and [path for path in paths if not any(PACKAGE.rglob(path))] == []


def test_the_messages_under_troubleshooting_are_the_products():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    parts = [part.strip() for quote in re.findall("`(.*?)`", " ".join(first_cells)) for part in quote.split("…")]
    assert len(parts) > 20 and [part for part in parts if part not in texts] == []
