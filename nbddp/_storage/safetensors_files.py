"""The safetensors format: a JSON header, and then each tensor's bare bytes.

The library's own reader maps a local file and its writer takes a whole file's tensors at once. Here a rank reads some
rows, from any disk, and a file is written a tensor at a time.
"""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Mapping, Sequence

import torch

from nbddp._storage import disk
from nbddp._storage.stored_tensors import Piece, Root, StoredTensor

SUFFIX = ".safetensors"
INDEX = f"model{SUFFIX}.index.json"

_MOST_HEADER = 100 << 20  # bytes, as in the library
_NAMES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8"},
    **{"U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}
_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def in_file(path: str) -> dict[str, StoredTensor]:
    root, name = Root(os.path.dirname(path)), os.path.basename(path)
    size, found = disk.current.stamp(path)[0], {}
    try:
        (length,) = struct.unpack("<Q", disk.current.read(path, 0, 8))
        if length > min(size - 8, _MOST_HEADER):
            raise ValueError("it has no header")
        entries = json.loads(disk.current.read(path, 8, length))
        entries.pop("__metadata__", None)
        for key, entry in entries.items():
            dtype, shape, (start, end) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
            if end - start != math.prod(shape) * dtype.itemsize or start < 0 or 8 + length + end > size:
                raise ValueError(f"it does not hold all of {key}")
            piece = Piece(name, 8 + length + start, end - start, (0,) * len(shape), shape, None)
            found[key] = StoredTensor(root, shape, dtype, [piece] if end > start else [])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file ({error}). Nothing was loaded.") from None
    return found


def in_folder(path: str, names: Sequence[str]) -> dict[str, StoredTensor]:
    """`names` are the folder's entries. With neither `model.safetensors` nor an index, all its files count."""
    indexes = [INDEX] if INDEX in names else [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    chosen = [name for name in names if name.endswith(SUFFIX)]
    if f"model{SUFFIX}" in names:
        chosen = [f"model{SUFFIX}"]
    elif len(indexes) == 1:
        chosen = _listed_in(os.path.join(path, indexes[0]))
    if absent := [name for name in chosen if name not in names]:
        raise FileNotFoundError(f"{path} lacks {', '.join(absent)}, which its index names. Nothing was loaded.")
    found: dict[str, StoredTensor] = {}
    for name in chosen:
        tensors = in_file(os.path.join(path, name))
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"Several files in {path} have {min(twice)}, and no index says which. Name one file.")
        found.update(tensors)
    return found


def _listed_in(index: str) -> list[str]:
    try:
        return sorted(set(json.loads(disk.current.read(index, 0, disk.current.stamp(index)[0]))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{index} is damaged: it has no weight_map. Nothing was loaded.") from None


def header(outline: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> bytes:
    """What precedes the bytes of tensors of these shapes and dtypes, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, (shape, dtype) in outline.items():
        if dtype not in _CODES:
            raise TypeError(f"{key} is of {dtype}, which safetensors cannot hold.")
        end = start + math.prod(shape) * dtype.itemsize
        entries[key], start = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}, end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
