"""Small copies of logged images, as HTML that holds its pixels, so that a saved notebook keeps them."""

from __future__ import annotations

import base64
import functools
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

MOST = 8  # names in a run's display
LARGE, SMALL = 384, 192  # pixels, of the longer side

_LEAST_SHOWN = 96  # pixels; a smaller image is enlarged by the page
_MOST_BYTES = 40_000


def cut(text: str, length: int) -> str:
    """At most so many characters, with an ellipsis where some are missing."""
    return text if len(text) <= length else f"{text[: length - 1]}\N{HORIZONTAL ELLIPSIS}"


@functools.lru_cache(2 * MOST)  # a file is never rewritten
def _tag(path: Path, side: int) -> str:
    from PIL import Image

    with Image.open(path, formats=["PNG"]) as original:
        image = original.convert("RGBA")
    image.thumbnail((side, side))
    kind, file = "png", io.BytesIO()
    image.save(file, kind)
    for quality in (85, 60, 30, 5):
        if file.tell() > _MOST_BYTES:
            kind, file = "jpeg", io.BytesIO()
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            on_white.convert("RGB").save(file, kind, quality=quality)
    zoom = -(-_LEAST_SHOWN // max(image.size))
    return (
        f'<img src="data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}" '
        f'width="{image.width * zoom}" height="{image.height * zoom}" '
        f'style="display: block; margin: 0{"; image-rendering: pixelated" if zoom > 1 else ""}">'
    )


def card(path: Path, title: str, remark: str, side: int = LARGE) -> str:
    try:
        picture = _tag(path, side)
    except OSError:
        picture = "<div>The file is gone or damaged.</div>"
    title = escape(cut(title, 100).encode(errors="replace").decode())
    caption = f'<div style="max-width: {side}px">{title} <span style="opacity: .65">{remark}</span></div>'
    return f'<div style="padding: 3px 8px 8px; border: 1px solid #8884; border-radius: 6px">{caption}{picture}</div>'


def row(cards: Sequence[str], remark: str) -> str:
    font = "font: 13px/1.6 var(--jp-ui-font-family, system-ui, sans-serif)"
    return (
        f'<div class="nbddp-images tex2jax_ignore mathjax_ignore" style="{font}; margin-top: 4px">'
        f'<div style="display: flex; flex-wrap: wrap; align-items: flex-start; gap: 8px">{"".join(cards)}</div>'
        f'<span style="opacity: .65">{remark}</span></div>'
    )
