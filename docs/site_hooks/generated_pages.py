"""MkDocs hooks: the reference's entries, and checks of the links that MkDocs would not see."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import nbddp

_ROOT = Path(__file__).parents[2]
_log = logging.getLogger("mkdocs.hooks")  # a warning fails the build


def on_files(files: Files, config: Any) -> Files:
    """The README is the home page, so its links are checked too."""
    text = re.sub(r"\]\((?!#|\w+:)", "](../", (_ROOT / "README.md").read_text()).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def as_path(link: re.Match[str]) -> str:
        if not (_ROOT / link[2]).exists():
            _log.warning("%s links to %s, which is not in the repository", page.file.src_uri, link[2])
        return f"{link[1]} (`{link[2]}`)"

    entries = "\n\n".join(f"::: nbddp.{name}" for name in sorted(nbddp.__all__, key=str.lower))
    markdown = markdown.replace("<!-- nbddp.__all__ -->", entries)
    return re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", as_path, markdown)  # the site has only docs/
