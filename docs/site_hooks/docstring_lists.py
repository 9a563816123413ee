"""A Griffe extension. The docstrings are plain text for `help()`, with a line `name: meaning` for each option."""

from __future__ import annotations

import re
from typing import Any

import griffe

_ENTRY = re.compile(r"^((?:[a-z_*][\w*]*(?:\(\w*\))?(?:, )?)+): ", re.MULTILINE)


class DocstringLists(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            paragraphs = obj.docstring.value.split("\n\n")
            listed = (_ENTRY.sub(r"- `\1`: ", each) if _ENTRY.match(each) else each for each in paragraphs)
            obj.docstring.value = "\n\n".join(listed)
