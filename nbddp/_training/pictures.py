"""Turns what `log_image` is given into a PNG file's bytes."""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_LONGEST_SIDE = 4096
_GAP = 2  # pixels, between the images of a grid


def encode(name: str, given: Any) -> bytes:
    batch = given if isinstance(given, (list, tuple)) else [given]
    images = [image for each in batch for image in _images(name, each)]
    if not images or not all(min(image.size) for image in images):
        raise ValueError(f"The image {name} is empty.")
    image, file = images[0] if len(images) == 1 else _grid(images), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "png", compress_level=1)  # training waits for this
    return file.getvalue()


def _images(name: str, given: Any) -> list[Image.Image]:
    if isinstance(given, Image.Image):
        if given.mode.startswith(("I", "F")):  # more than a byte for each pixel
            values = torch.frombuffer(bytearray(given.convert("F").tobytes()), dtype=torch.float32)
            return _from_tensor(name, values.view(given.height, given.width), channels_last=False)
        has_alpha = "transparency" in given.info or given.mode.endswith(("A", "a"))
        return [given.convert("RGBA" if has_alpha else "L" if given.mode in ("1", "L") else "RGB")]
    if isinstance(given, torch.Tensor):
        return _from_tensor(name, given.detach().cpu(), channels_last=False)
    if "numpy" in sys.modules and isinstance(given, sys.modules["numpy"].ndarray) and given.dtype.kind in "biuf":
        plain = given.astype(given.dtype.newbyteorder("="), order="C")  # torch takes no negative strides
        return _from_tensor(name, torch.from_numpy(plain), channels_last=True)
    if hasattr(given, "savefig"):
        given.savefig(file := io.BytesIO(), format="png")
        return [Image.open(file)]
    raise TypeError(
        f"log_image takes a tensor, an array of numbers, a PIL image or a matplotlib figure, but {name} is a "
        f"{type(given).__name__}."
    )


def _from_tensor(name: str, tensor: torch.Tensor, *, channels_last: bool) -> list[Image.Image]:
    """`channels_last` decides where the shape allows both."""
    shape = tuple(tensor.shape)
    first, last = (len(shape) in (3, 4) and shape[at] in _MODES for at in (-3, -1))
    if first or last:
        batch = tensor if last and (channels_last or not first) else tensor.movedim(-3, -1)
    elif len(shape) in (2, 3):
        batch = tensor.unsqueeze(-1)
    else:
        raise ValueError(
            f"The image {name} has the shape {shape}. log_image takes HW, CHW or HWC with 1, 3 or 4 channels, or a "
            "batch of them."
        )
    if tensor.is_complex():
        raise TypeError(f"The image {name} is complex. Log its abs().")
    if not tensor.numel():
        return []
    height, width, channels = batch.shape[-3:]
    images = []
    for pixels in _as_bytes(batch).reshape(-1, height * width * channels):
        torch.frombuffer(data := bytearray(len(pixels)), dtype=torch.uint8).copy_(pixels)  # NumPy may be missing
        images.append(Image.frombytes(_MODES[channels], (width, height), bytes(data)))
    return images


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Floats from 0 to 1 and integers from 0 to 255 are taken as they are. Any other range is stretched to fit."""
    if tensor.dtype == torch.uint8:
        return tensor
    white = 1.0 if tensor.is_floating_point() or tensor.dtype == torch.bool else 255.0
    values = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    low, high = (float(each) for each in values.aminmax())
    if not math.isfinite(low + high):
        finite = values[values.isfinite()]
        low, high = (float(each) for each in finite.aminmax()) if finite.numel() else (0.0, white)
    if (low >= 0 and high <= white) or low == high:
        low, high = 0.0, white
    return (values - low).div_(high - low).mul_(255).nan_to_num_(0.0).clamp_(0, 255).round_().to(torch.uint8)


def _grid(images: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(images)))
    width, height = (max(image.size[axis] for image in images) + _GAP for axis in (0, 1))
    mode = max((image.mode for image in images), key=len)
    grid = Image.new(mode, (columns * width - _GAP, math.ceil(len(images) / columns) * height - _GAP), "white")
    for at, image in enumerate(images):
        grid.paste(image, (at % columns * width, at // columns * height))
    return grid
