"""Signed pickles, for whatever passes from rank to rank.

gloo, NCCL and torchrun's store take any connection, and a pickle can run any code. So each one carries an HMAC under a
secret that only the job's ranks have, and that is checked before it is loaded.
"""

from __future__ import annotations

import hashlib
import hmac
import io
import pickle
from typing import Any

from nbddp._security import plain_data, user_secret

_SIZE = hashlib.sha256().digest_size

_launch_secret: bytes | None = None


def use(secret: bytes) -> None:
    """Take the secret that the supervisor made for this group of ranks."""
    global _launch_secret
    _launch_secret = secret


def _signature(content: bytes | memoryview) -> bytes:
    return hmac.digest(_launch_secret or user_secret.get(), content, "sha256")


def dumps(obj: Any, pickler: type[pickle.Pickler] = plain_data.Pickler) -> bytearray:
    pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(obj)
    signed = bytearray(_signature(file.getbuffer()))
    signed += file.getbuffer()
    return signed


def loads(signed: bytes | bytearray | memoryview, sender: str) -> Any:
    """Load what `dumps` gave in another rank. Raises PermissionError if that rank had not this one's secret.

    Outside a launch the nodes may have no secret in common, so plain data is loaded whoever signed it.
    """
    signature, content = memoryview(signed)[:_SIZE], memoryview(signed)[_SIZE:]
    if hmac.compare_digest(signature, _signature(content)):
        return pickle.loads(content)
    if _launch_secret is not None:
        raise PermissionError(
            f"What came from {sender} is not signed by this run, so it was not loaded. Either the ranks are in "
            "different collectives, or another process has joined their connections."
        )
    try:
        return plain_data.loads(content)
    except Exception as error:
        raise PermissionError(
            f"What came from {sender} is not signed with this rank's secret, and is not plain data ({error}), so it "
            f"was not loaded. If the nodes do not share a home folder, set {user_secret.VARIABLE} to the same long, "
            "random text on all of them."
        ) from None
