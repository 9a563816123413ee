"""Where a rank is, in the notebook's words."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from collections.abc import Iterable, Sequence

from nbddp._compat import cell_files, library_files
from nbddp._protocol.messages import Place

BACKWARD = "backward()"
CRASH = "Fatal Python error"  # how faulthandler begins the dump of one

_DUMPED = re.compile(r'File "(.*)", line (\d+) in (.*)')


def file_name(file: str) -> str:
    if label := cell_files.label(file):
        return label
    with contextlib.suppress(FileNotFoundError):  # the working directory was deleted
        file = file.removeprefix(os.getcwd() + os.sep)
    return file.rpartition(f"site-packages{os.sep}")[2]


def at(line: tuple[str, int] | None) -> str:
    """As in ` at Cell In[7], line 12`, or nothing."""
    return "" if line is None else f" at {file_name(line[0])}, line {line[1]}"


def source(place: Place) -> str:
    return linecache.getline(place.file, place.line).strip()


def users(stack: Sequence[Place]) -> Place | None:
    """The innermost place in the user's own code."""
    own = (each for each in reversed(stack) if not library_files.is_library(each.file))
    return next((each for each in own if not each.file.startswith(("<frozen", "<string>"))), None)


def collective(stack: Sequence[Place]) -> str | None:
    """The call into torch.distributed that the stack is in, or the part of DDP that may wait for other ranks."""
    for place in stack:
        if place.file.endswith("distributed_c10d.py"):
            return place.function
    if stack and stack[-1].file.endswith("torch/autograd/graph.py"):
        return BACKWARD
    if stack and stack[-1].file.endswith(("torch/nn/parallel/distributed.py", "torch/distributed/utils.py")):
        in_ddp = (each.function for each in stack if each.file.endswith("torch/nn/parallel/distributed.py"))
        return "DDP's constructor" if "__init__" in in_ddp else "DDP's forward"
    return None


def from_dump(text: str) -> list[Place]:
    """The stack of the thread that crashed, or else of the main one, which faulthandler writes last."""
    threads = re.split(r"^(?=(?:Current t|T)hread 0x)", text.rpartition(CRASH)[2], flags=re.MULTILINE)
    found = _DUMPED.findall(next((each for each in threads if each.startswith("Current thread")), threads[-1]))
    return [Place(file, int(line), function) for file, line, function in reversed(found)]


def listing(stack: Sequence[Place]) -> str:
    """As in a traceback: the latest call last, without nbddp's frames or those that started the rank."""
    ours = [at for at, each in enumerate(stack) if library_files.is_nbddps(each.file)]
    shown = (each for each in stack[ours[0] if ours else 0 :] if not library_files.is_nbddps(each.file))
    return "".join(
        f"  {file_name(each.file)}, line {each.line}, in {each.function}\n"
        + (f"    {source(each)}\n" if source(each) else "")
        for each in shown
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2, 3`, or `ranks 0 to 7`."""
    ranks = sorted(ranks)
    if len(ranks) > 4 and ranks[-1] - ranks[0] + 1 == len(ranks):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
