"""A rank's death or exception, in words. Nothing of the user's is loaded for this."""

from __future__ import annotations

import contextlib
import signal

from nbddp._devices import accelerator
from nbddp._protocol import messages
from nbddp._run import places

_LAST_LINES = 20


def death(exited: messages.RankExited, output: str, dump: str) -> str:
    code = exited.code
    if code is None:
        cause = f"was lost: {exited.detail}"
    elif code >= 0:
        cause = f"exited with status {code} before it had finished."
    else:
        cause = f"was killed by {_signal_name(-code)}."
    if code == -signal.SIGKILL:
        cause += (
            " That is often the system running out of memory: try a smaller batch, or fewer ranks or loader workers."
        )
    if accelerator.is_broken_by(output[-20_000:]):
        cause += f" Its device had reported an error. {accelerator.BROKEN_ADVICE}"
    if places.CRASH in dump and (stack := places.listing(places.from_dump(dump))):
        cause += f"\nIts Python stack, with the latest call last:\n{stack.rstrip()}"
    lines = output[-20_000:].splitlines()
    last = "\n".join(f"    {line}" for line in lines[-_LAST_LINES:] if line.strip())
    who = f"rank {exited.rank}" + (f", on the node {exited.node}," if exited.node else "")
    return f"{who} {cause}" + (f"\nIts last output:\n{last}" if last else "")


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def stack_of(remote: messages.RemoteError) -> list[messages.Place]:
    return [messages.Place(frame.file, frame.line, frame.function) for frame in remote.frames]


def as_text(remote: messages.RemoteError) -> str:
    before = "" if remote.cause is None else f"{as_text(remote.cause)}\nwhich led to\n"
    return f"{before}{places.listing(stack_of(remote))}{remote.type_name}: {remote.text}"
