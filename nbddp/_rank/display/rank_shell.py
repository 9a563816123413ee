"""A small IPython shell in a rank, for magics, `!` commands and the formatting of rich output."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import sys
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbddp._protocol import messages
from nbddp._rank.display import publishing
from nbddp._transfer.state import code

_folders: list[Any] = []


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        display_id = (options.get("transient") or {}).get("display_id")
        data = {kind: value for kind, value in data.items() if "jupyter.widget" not in kind}  # it lives here
        publishing.show(
            messages.Show(data, metadata or {}, display_id, "update" if options.get("update") else "display")
        )

    def clear_output(self, wait: bool = False) -> None:
        publishing.show(messages.Show({}, {"wait": wait}, action="clear"))


class _Shell(InteractiveShell):
    system = InteractiveShell.system_raw

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, None]:
        return None, None  # figures are inline already

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        """`%cd` and its like need their history in the namespace, from where it must not go to the notebook."""
        with contextlib.ExitStack() as afterwards:
            if "_dh" not in self.user_ns:
                self.user_ns["_dh"] = _folders
                afterwards.callback(self.user_ns.pop, "_dh", None)
            return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def init_virtualenv(self) -> None:
        pass

    def init_prompts(self) -> None:
        pass  # Lightning refuses DDP where sys.ps1 is set


def _png(figure: Any) -> str:
    from nbddp._rank.display import figures

    return figures.png(figure)


@functools.cache
def get() -> InteractiveShell:
    namespace = code.namespace()
    before = dict(namespace)
    shell: Any = _Shell.instance(
        config=Config(HistoryManager={"enabled": False}),
        ipython_dir=multiprocessing.util.get_temp_dir(),
        user_module=sys.modules["__main__"],
        display_pub_class=_Publisher,
        colors="nocolor",
        cache_size=0,  # there is no Out
    )
    namespace.clear()  # the shell's own In, Out and _ must not go to the notebook
    namespace.update(before)
    shell.display_formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _png)
    return shell  # type: ignore[no-any-return]
