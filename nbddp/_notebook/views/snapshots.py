"""Makes the picture of a run that is still going say so once it is old.

Nobody tells an output that its kernel is gone, or that it was saved and opened again. So each picture is drawn as old:
greyed, under a line that says when it was taken. A CSS animation hides that for some seconds, within which the next
picture replaces it. Where the style sheet is stripped, as in a notebook that is not trusted, it is old from the start.
"""

from __future__ import annotations

import re
import shlex
import time
from dataclasses import dataclass

from nbddp._notebook import shell
from nbddp._notebook.views import style

FRESH_FOR = 10  # seconds

_KEYFRAMES = (
    "@keyframes nbddp-unsaid{from,to{visibility:hidden;height:0}}@keyframes nbddp-fresh{from,to{opacity:1;filter:none}}"
)


def moment(seconds: float) -> str:
    """A time since the epoch, with its zone, since the reader may be in another."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


@dataclass(frozen=True)
class Snapshot:
    key: str  # of the view, which its pictures share
    name: str  # of the run, for the command line
    is_sweep: bool = False
    button: str = ""  # the label of the view's button, if it has one
    fresh_for: float = FRESH_FOR

    def _notice(self, taken: float) -> str:
        kind, opener = ("sweep", "list_runs") if self.is_sweep else ("run", "load_run")
        command, call = f"python -m nbddp watch {shlex.quote(self.name)}", f"nbddp.{opener}({self.name!r})"
        return (
            f"This is a snapshot from {moment(taken)}. The {kind} may have gone on or ended since. To see it now, run "
            f"`{command}` in a terminal, or `{call}` in a cell."
        )

    def bundle(self, html: str, text: str) -> dict[str, str]:
        """An output with this picture, taken now."""
        taken = time.time()
        notice, view = self._notice(taken), f'.nbddp-live[data-key="{self.key}"]'
        session = getattr(getattr(getattr(shell.current(), "kernel", None), "session", None), "session", "")
        return style.bundle(
            f'<div class="nbddp-live" data-key="{self.key}" data-taken="{taken:.3f}" data-session="{session}" '
            f'data-button="{self.button}"><style>{_KEYFRAMES}'
            f"{view}>.nbddp-old{{animation:nbddp-unsaid {self.fresh_for:.0f}s}}"
            f"{view}>.nbddp-picture{{animation:nbddp-fresh {self.fresh_for:.0f}s}}</style>"
            f'<div class="nbddp-old tex2jax_ignore mathjax_ignore" style="{style.FONT}; overflow: hidden">'
            f"{_with_code(style.notice(notice, style.AMBER))}</div>"
            f'<div class="nbddp-picture" style="opacity: .6; filter: grayscale(1)">{html}</div></div>',
            f"{text}\n{notice}",
        )


def _with_code(html: str) -> str:
    return re.sub("`(.*?)`", r'<code style="white-space: normal">\1</code>', html)
