"""The bar of rank 0, while what it brings back takes long."""

from __future__ import annotations

from nbddp._protocol import messages
from nbddp._rank.link import Link
from nbddp._transfer.table.largest import Meter, Shown
from nbddp._transfer.table.object_table import ObjectTable

_ID, _LABEL = -2, "bringing back"  # the job's own bars have no negative ids


def meter(link: Link, table: ObjectTable) -> Meter:
    """It follows the table's surveys from now on. Give it to the outbox, which ends that."""

    def show(shown: Shown) -> None:
        link.show_bar(messages.Bar(_ID, _LABEL, *shown, leave=False))
        link.still_working()

    made = Meter(show)
    table.progress = made.looking_at
    return made
