"""A private folder that both ends of a stream see. Large segments pass through it where the stream is slow."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from nbddp._cluster.nodes.chunk_cache import write_at
from nbddp._security import private_folders
from nbddp._transfer.memory.segment import Segment, Span

_BLOCK = 1 << 22


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def new(cls, parent: Path) -> Spool | None:
        """None if no private folder can be made there."""
        with contextlib.suppress(OSError):
            if private_folders.make(parent) and private_folders.make(path := parent / f"spool-{secrets.token_hex(8)}"):
                return cls(str(path))
        return None

    @classmethod
    def found(cls, path: str) -> Spool | None:
        """The other end's, if this machine sees it."""
        return cls(path) if os.path.isdir(path) and private_folders.make(Path(path)) else None

    def put(self, segment: Segment, span: Span) -> str:
        """Write a part of a segment, and give the file's name. A disk that is full raises OSError."""
        path, end = Path(self.path, secrets.token_hex(8)), sum(span)
        try:
            with open(path, "xb") as file:
                for offset in range(span[0], end, _BLOCK):
                    file.write(os.pread(segment.fd, min(_BLOCK, end - offset), offset))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return path.name

    def take(self, name: str, segment: Segment | None, span: Span) -> None:
        """Move a file into its place in a segment, or drop it."""
        path, offset = Path(self.path, name), span[0]
        with open(path, "rb", buffering=0) as file:
            while segment is not None and offset < sum(span):
                if not (block := file.read(_BLOCK)):
                    raise EOFError(f"{path} is shorter than its writer said")
                write_at(segment, offset, block)
                offset += len(block)
        path.unlink()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
