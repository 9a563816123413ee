"""Runs a notebook in a real kernel, prints what it printed, and saves the result under build/."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, extra_arguments=["--log-level=ERROR"]).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            print((output.get("text") or output.get("data", {}).get("text/plain", "")).rstrip())
    saved = Path("build") / path.name
    saved.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, saved)
    print(f"The notebook with its output and plots is in {saved}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
