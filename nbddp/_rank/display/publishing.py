"""Sends a rank's rich output to the notebook."""

from __future__ import annotations

from nbddp._protocol import messages
from nbddp._rank.link import Link

link: Link | None = None
showing = False  # whether anyone sees this rank's output


def show(message: messages.Show) -> None:
    if showing and link is not None:
        link.ask(message)
