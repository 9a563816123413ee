"""`%%ddp` and `%ddp`: their arguments and their output. `_jobs/cell_jobs.py` does the work."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import functools
import re
import shlex
import sys
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbddp._jobs import cell_jobs, executors, preparation
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.spec import Invocation, JobSpec, check_auto
from nbddp._kernel import options
from nbddp._kernel.cells import as_a_launch
from nbddp._kernel.cells.cell_diff import Needs
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.gpus import free_gpus
from nbddp._kernel.returns import post_mortem
from nbddp._notebook import shell
from nbddp._notebook.magics import cell_source, exporting
from nbddp._notebook.magics.plain_cells import PlainCells
from nbddp._notebook.views import display, render
from nbddp._notebook.views.plain import Quiet
from nbddp._protocol import messages
from nbddp._supervisor import trackers
from nbddp._supervisor.plan import Options
from nbddp._sync.variable_states import Newest, VariableState
from nbddp._transfer.payload import CellCode


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(add_help=False, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def read(self, line: str) -> argparse.Namespace:
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            self.error(str(error))
        return self.parse_args(words)


def _count(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be the number of ranks, as in %%ddp 4, not {text!r}") from None


def _numbers_or(*words: str) -> Any:
    def parse(text: str) -> Any:
        parts = text.strip("[]").split(",")
        if text not in words and not all(part.strip().isdecimal() for part in parts):
            raise argparse.ArgumentTypeError(f"must be {' or '.join(words)}, or numbers such as 0,2, not {text!r}")
        return text if text in words else [int(part) for part in parts]

    return parse


def _names(text: str) -> list[str]:
    if not all(name.isidentifier() for name in text.split(",")):
        raise argparse.ArgumentTypeError(f"must be names of variables, such as model,opt, not {text!r}")
    return text.split(",")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be a name and a value, such as HF_HOME=/data, not {text!r}")
    return name, value


_CELL = _Parser(prog="%%ddp")
_CELL.add_argument("nprocs", nargs="?", type=_count, metavar="N")
_CELL.add_argument("--devices", type=_numbers_or("cpu", "free"), metavar="cpu|free|0,1")
_CELL.add_argument("--ranks", type=_numbers_or("all"), default=[0], metavar="all|0,2")
_CELL.add_argument("--fresh", action="store_true")
_CELL.add_argument("--detach", action="store_true")
_CELL.add_argument("--keep", type=_names, action="extend", default=[], metavar="NAME[,NAME]")
_CELL.add_argument("--env", type=_variable, action="append", metavar="NAME=VALUE")
_CELL.add_argument("--seed", type=int)
_CELL.add_argument("--deterministic", action="store_true", default=None)
_CELL.add_argument("--backend")
_CELL.add_argument("--timeout", type=float, metavar="SECONDS")
_CELL.add_argument("--display", choices=options.DISPLAYS)
_CELL.add_argument("--cluster", metavar="NAME")
_CELL.add_argument("--log-to", action="append", default=[], metavar="tensorboard|wandb|NAME")
_CELL.add_argument("--run-dir", metavar="FOLDER")
_CELL.add_argument("--resume", nargs="?", const=True, default=False, metavar="PATH")
_CELL.add_argument("--overwrite", action="store_true")
_CELL.add_argument("--independent", action="store_true")
_CELL.add_argument("--auto", action="store_true")
_CELL.add_argument("--export", metavar="FOLDER")

_cell_arguments = functools.lru_cache(16)(_CELL.read)

_LINE = _Parser(prog="%ddp", usage="%%ddp status | pull NAME [--rank R] | push NAME | debug [RANK] | stop [--discard]")
_LINE.add_argument("command", choices=["status", "pull", "push", "debug", "stop"])
_LINE.add_argument("names", nargs="*")
_LINE.add_argument("--rank", type=int)
_LINE.add_argument("--discard", action="store_true")


class _Result:
    """A rank's last value, already formatted."""

    def __init__(self, output: messages.Show) -> None:
        self._output = output

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._output.data, self._output.metadata

    def __repr__(self) -> str:
        return str(self._output.data.get("text/plain", ""))


def run_cell(line: str, text: str) -> _Result | None:
    ipython = shell.current()
    options.check_platform()
    arguments = _cell_arguments(line)
    given = {name: getattr(arguments, name) for name in ("nprocs", "devices", "backend", "timeout", "deterministic")}
    given["env"] = arguments.env and dict(arguments.env)
    cell, needs = cell_source.compile_cell(ipython, line, text)
    if arguments.export is not None:
        _export(arguments, cell, needs)
        return None
    try:
        if arguments.cluster is not None:
            if arguments.cluster not in ipython.user_ns:
                raise ValueError(f"--cluster takes the name of a variable, and there is no {arguments.cluster!r}.")
            given["cluster"] = ipython.user_ns[arguments.cluster]
        given = {name: value for name, value in given.items() if value is not None}
        if arguments.detach and (arguments.keep or arguments.fresh):
            raise ValueError("--detach runs the cell on new ranks that end with it, so leave out --keep and --fresh.")
        given, wanted = (
            (given, options.resolve(**given)) if arguments.detach else cells.resolve(given, fresh=arguments.fresh)
        )
        listed = [] if arguments.ranks == "all" else sorted(set(arguments.ranks))
        if listed and listed[-1] >= wanted.size:
            raise ValueError(f"--ranks has {listed[-1]}, but the ranks are 0 to {wanted.size - 1}.")
        if listed and 0 < wanted.least_free <= listed[-1]:
            wanted = dataclasses.replace(wanted, least_free=listed[-1] + 1)
        for name in arguments.keep:
            if name not in ipython.user_ns and name not in needs.stores:
                raise ValueError(
                    f"--keep names {name!r}, which the notebook does not have and the cell does not assign."
                )
        options.check_seed(arguments.seed)
        check_auto(arguments.auto, arguments.independent)
        folder = options.check_folder(arguments.run_dir, arguments.resume, arguments.overwrite)
        log_to = trackers.check_names(arguments.log_to, ipython.user_ns)
        options.check_detachable(log_to if arguments.detach else ())
        watch = display.choose(options.check_display(arguments.display))
    except (TypeError, ValueError) as error:
        _CELL.error(str(error))

    def spec_on(ranks: Options, **more: Any) -> JobSpec:
        ranks, shown = dataclasses.replace(ranks, seed=arguments.seed), listed or range(ranks.size)
        asked = {"folder": folder, "log_to": log_to, "independent": arguments.independent, "auto": arguments.auto}
        return JobSpec("%%ddp", ranks, watch, shown=shown, **asked, **more)

    if arguments.detach:
        call = _as_a_call(cell, needs)
        executors.submit(spec_on(free_gpus.choose(wanted), call=call, executor="detached"), WriteBack(in_place=True))
        return None
    if not any(isinstance(each, PlainCells) for each in ipython.ast_transformers):
        ipython.ast_transformers.append(PlainCells())
    cells.bring = functools.partial(cell_jobs.bring, watch=watch)
    cells.store_shards = functools.partial(cell_jobs.store_shards, watch)
    with cells.session_for(given, wanted, needs, folder, fresh=arguments.fresh) as session:
        spec = spec_on(session.options)
        cell = dataclasses.replace(cell, auto=spec.auto, streams=preparation.notebooks_streams(spec))
        view = cell_jobs.run_cell(spec, session, cell, needs, arguments.keep)
    return view.result and _Result(view.result)


def _as_a_call(cell: CellCode, needs: Needs) -> Invocation:
    cells.fetch(*needs.reads, *needs.guesses)
    fn = as_a_launch.function_for(cell, needs)
    return Invocation(fn, (), {}, {"%%ddp": fn}, bring_back=True)


def _export(arguments: argparse.Namespace, cell: CellCode, needs: Needs) -> None:
    for name in ("fresh", "detach", "keep", "cluster", "run_dir", "resume"):
        if getattr(arguments, name):
            _CELL.error(
                f"--export writes the cell as a script and does not run it, so leave out --{name.replace('_', '-')}."
            )
    names = ("seed", "overwrite", "auto", "independent", "backend", "timeout")
    given = {name: getattr(arguments, name) for name in names}
    given.update(deterministic=bool(arguments.deterministic), env=dict(arguments.env or ()))
    given["devices"] = "cpu" if arguments.devices == "cpu" else None
    given["log_to"] = [name for each in arguments.log_to for name in each.split(",")]
    try:
        folder = exporting.export(_as_a_call(cell, needs), arguments.export, **given)
    except FileExistsError as error:
        raise FileExistsError(str(error).replace("overwrite=True", "--overwrite")) from None
    print(exporting.how_to_run(folder, arguments.nprocs))


def run_line(line: str) -> Any:
    if line.strip().isdecimal():
        _LINE.error("To run a cell on ranks, start it with %%ddp: two percent signs, on its first line.")
    # The quotes of a key belong to the name.
    arguments = _LINE.read(
        re.sub(r"\S*\[.*?\](?=\s|$)|\S*\[\S*", lambda found: shlex.quote(found[0]), line) or "status"
    )
    command, names = arguments.command, arguments.names
    if arguments.discard and command != "stop":
        _LINE.error("--discard belongs to stop")
    if command == "debug" and len(names) + (arguments.rank is not None) <= 1 and all(map(str.isdecimal, names)):
        return _debug(int(names[0]) if names else arguments.rank)
    if bool(names) != (command in ("pull", "push")) or (arguments.rank is not None and command != "pull"):
        _LINE.error(f"these are not the arguments of {command}")
    if command == "stop":
        print(cells.stop(discard=arguments.discard))
    elif command == "status":
        _status()
    elif command == "push":
        for name in names:
            cell_jobs.push(name, Quiet)
    watch = display.choose(options.check_display(None))
    parts = [cell_jobs.pull(*_part(name), arguments.rank or 0, watch) for name in names if command == "pull"]
    return parts[0] if len(parts) == 1 else tuple(parts) if any(each is not None for each in parts) else None


def _part(text: str) -> tuple[str, list[tuple[bool, Any]]]:
    """A variable, and the attributes and items below it."""
    steps: list[tuple[bool, Any]] = []
    with contextlib.suppress(SyntaxError, ValueError):
        node = ast.parse(text, mode="eval").body
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            steps.insert(
                0, (True, node.attr) if isinstance(node, ast.Attribute) else (False, ast.literal_eval(node.slice))
            )
            node = node.value
        if isinstance(node, ast.Name):
            return node.id, steps
    _LINE.error(f"pull takes a variable, or its attributes and items, as in trainer.state.history[0], not {text!r}")


def _debug(rank: int | None) -> None:
    if not getattr(getattr(shell.current(), "kernel", None), "_allow_stdin", True):
        raise RuntimeError("The debugger needs a front end that can ask for input, and this one cannot.")
    failure = post_mortem.latest()
    if failure is None:
        return cell_jobs.debug(rank, Quiet)
    if rank not in (None, failure.rank):
        raise ValueError(
            f"Only the frames of rank {failure.rank}, which failed first, were kept. To look at rank {rank}, put "
            "breakpoint() into the function."
        )
    print(f"These are rank {failure.rank}'s frames, with copies of their variables on the CPU.")
    debugger = shell.current().debugger_cls()
    debugger.reset()
    debugger.interaction(None, failure.traceback())


def _status() -> None:
    session = cells.current()
    if session is None or session.ranks is None:
        print("No ranks are up.")
        return
    ranks = cell_jobs.describe(Quiet)
    lines = [f"{session.options.where}, over {session.options.backend}, seed {session.seed}"]
    for rank, each in enumerate(ranks):
        on_gpu = f", {render.size(each.memory[1])} on the GPU" if each.device != "cpu" else ""
        lines.append(
            f"  rank {rank}: {each.device}, process {each.pid}, {render.size(each.memory[0])} of memory{on_gpu}"
        )
    rows = [
        (name, kind, render.size(size) if size else "", _flags(session.replica.state_of(name)))
        for name, kind, size in sorted(ranks[0].variables)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines.append("Variables on rank 0:" if rows else "No variables.")
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    sys.stdout.write("\n".join(lines) + "\n")


def _flags(state: VariableState) -> str:
    flags = {
        "only on the ranks": state.newest is Newest.ONLY_ON_RANKS,
        "newer on the ranks": state.newest is Newest.ON_RANKS or state.stale,
        "kept": state.is_kept,
        "differs between ranks": state.differs,
        "bare in the notebook": state.is_wrapped,
    }
    return ", ".join(text for text, holds in flags.items() if holds)
