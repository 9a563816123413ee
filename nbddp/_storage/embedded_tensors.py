"""A tensor on disk, copied into a file that holds other things too."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbddp._storage.stored_tensors import Piece, Root, StoredTensor

_AT_ONCE = 16 << 20  # bytes


def embed(tensor: StoredTensor, append: Callable[[int, Iterable[memoryview]], tuple[int, int]]) -> tuple[Any, ...]:
    """`append` takes a length and its chunks. Gives the function that opens the copy, and its later arguments."""
    pieces = []
    for piece in tensor.pieces:
        end = piece.start + piece.length
        starts = range(piece.start, end, _AT_ONCE)
        chunks = (memoryview(tensor.root.read(piece.file, at, min(_AT_ONCE, end - at))) for at in starts)
        pieces.append((append(piece.length, chunks)[0], *piece[2:]))
    return in_file, tuple(tensor.shape), tensor.dtype, pieces


def in_file(path: str, shape: tuple[int, ...], dtype: torch.dtype, pieces: list[tuple[Any, ...]]) -> StoredTensor:
    folder, name = os.path.split(path)
    return StoredTensor(Root(folder), shape, dtype, [Piece(name, *each) for each in pieces])
