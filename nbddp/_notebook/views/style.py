"""The look that the displays of runs and sweeps share."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

BLUE, GREEN, AMBER, RED, GREY = "#2f81f7", "#2da44e", "#d29922", "#e5534b", "#888888"
COLOURS = {"finished": GREEN, "pruned": GREY, "stopped": AMBER, "interrupted": AMBER, "failed": RED, "died": RED}
FONT = "font: 13px/1.6 var(--jp-ui-font-family, system-ui, sans-serif); font-variant-numeric: tabular-nums"
CODE = "font: 12px/1.5 var(--jp-code-font-family, monospace); white-space: pre; overflow: hidden"
_CELL = "overflow: hidden; text-overflow: ellipsis"
WRAPPED = "white-space: normal; overflow-wrap: anywhere"
CARD = "padding: 3px 8px; border: 1px solid #8884; border-radius: 6px; box-sizing: content-box"


def muted(text: str, style: str = "") -> str:
    return f'<span style="opacity: .65; {style}">{escape(text)}</span>'


def dot(state: str) -> str:
    colour = COLOURS.get(state, BLUE if state in ("running", "starting", "sending") else AMBER)
    return f'<span style="color: {"#888" if state == "ended" else colour}">&#9679;</span> '


def grid(columns: str, cells: Sequence[str], style: str = "") -> str:
    inner = "".join(f'<div style="{_CELL}">{cell}</div>' for cell in cells)
    style = f"display: grid; grid-template-columns: {columns}; column-gap: 14px; align-items: center; {style}"
    return f'<div style="{style}; margin-top: 4px; justify-content: start">{inner}</div>' if cells else ""


def notice(text: str, colour: str) -> str:
    style = f"margin-top: 6px; padding: 3px 8px; border-left: 3px solid {colour}; background: {colour}22; {WRAPPED}"
    return f'<div style="{style}">{escape(text)}</div>' if text else ""


def with_still_image(start: str, drawing: str, look: str = "") -> str:
    """A notebook that is not trusted loses the svg tags, and shows the image inside them."""
    image = base64.b64encode(f"{start}{drawing}</svg>".encode()).decode()
    return f'{drawing}<desc><img src="data:image/svg+xml;base64,{image}" style="{look}"></desc>'


def bundle(html: str, text: str) -> dict[str, str]:
    """A name may hold half a character, which no message can carry."""
    return {kind: each.encode(errors="replace").decode() for kind, each in (("text/html", html), ("text/plain", text))}
