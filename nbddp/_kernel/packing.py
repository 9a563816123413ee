"""The first stage of a launch, a sweep or a map: the call goes into a segment, with all that it needs."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbddp._kernel.capture import sending, surroundings
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.returns import writeback
from nbddp._kernel.returns.results import Sent
from nbddp._supervisor.plan import Options, Plan
from nbddp._supervisor.supervisor import Supervisor
from nbddp._transfer.memory.segment import Span
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable


class Invocation(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    roots: dict[str, Any]  # the user's function and arguments, by the names that messages use
    bring_back: bool | Sequence[str] = False


class Packed(NamedTuple):
    sent: Sent
    span: Span
    seed: int
    plan: Plan
    notes: list[str]


@dataclass(frozen=True)
class OnRanks:
    """Arrives as a function of the ranks' side, which the kernel's does not import."""

    name: str

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.name} runs on ranks only")

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def pack(
    call: Invocation,
    options: Options,
    supervisor: Supervisor,
    cleanup: contextlib.ExitStack,
    settle_seed: Callable[[], int],
    *,
    watch: bool = False,
    max_restarts: int = 0,
) -> Packed:
    """`settle_seed` comes last and may take a folder, so that a call which is refused changes nothing."""
    table, notes = ObjectTable(in_kernel=True, watch=watch), list[str]()
    cleanup.callback(table.clear)
    outbox = cleanup.enter_context(delta.Outbox(table))
    with sending.showing_progress(supervisor, outbox):
        payload, span = sending.pack_call(outbox, table, *call, notes)
        writeback.refuse_spread(payload.models)
        cells.refuse_older_values(entry.obj for entry in table.entries())
        seed, plan = settle_seed(), surroundings.plan(options, outbox.imports, max_restarts)
    notes += (*surroundings.opening_notes(options), *cells.notes_for_a_launch())
    return Packed(Sent(payload, table, outbox.segment), span, seed, plan, notes)
