"""Stores a run's values and states. A resume never replaces what is there with less."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from nbddp._protocol import messages
from nbddp._run.status import State
from nbddp._storage import checkpoint_files, files
from nbddp._storage.checkpoint_files import OWN_KEY
from nbddp._storage.result_files import UNWRITTEN, ResultFiles
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.recording import endings

Entry = dict[str, Any]  # "result" in run.json: true for each part that is there, or else the reason
Content = dict[str, Any]  # of states.pt


class SentResult(NamedTuple):
    """The files that the ranks sent."""

    values: Mapping[int, Reply[messages.StoredValue]]
    states: Reply[messages.StoredStates] | str  # or why there are none

    @property
    def steps(self) -> int:
        return 0 if isinstance(self.states, str) else self.states.message.steps


class Resumed:
    """What a run found in its folder, and what it has done with that."""

    def __init__(self, facts: dict[str, Any], *, has_checkpoint: bool) -> None:
        """`facts` are of the run that was there."""
        self.has_checkpoint = has_checkpoint
        self.has_restored = self.has_saved = False
        self.earlier: Entry | None = facts.get("earlier_result")
        if facts.get("result", {}).get("states") is True:
            self.earlier = {"finished": facts["status"] == "finished", **facts["result"], "summary": False}


class ResultWriter:
    def __init__(self, result_files: ResultFiles, note: Callable[[str], None]) -> None:
        self.error: OSError | None = None  # the first, if the disk refused a part
        self._files, self._note = result_files, note

    def write(self, sent: SentResult, state: State, resumed: Resumed | None) -> Entry:
        """Store the result of a run that has ended in this state."""
        earlier = resumed.earlier if resumed is not None and self._files.states.exists() else None
        if resumed is not None and state != "finished" and not resumed.has_saved:
            has_gone_further = sent.steps and (resumed.has_restored or state == "stopped")
            if not has_gone_further and (earlier is not None or resumed.has_checkpoint):
                return dict(earlier or {})  # with no states of its own, a folder gives its checkpoint's
        if resumed is None or earlier is None:
            return self._write_all(sent)
        new = _content_of(sent.states)
        has_models = bool(new and new[OWN_KEY]["models"])
        had_nothing_to_do = not has_models and (earlier["finished"] or resumed.has_checkpoint)
        if state == "finished" and (resumed.has_restored or had_nothing_to_do):
            return self._complete(earlier, sent, new)
        if earlier["finished"]:
            self._note(f"The result that this run replaces is kept in {self._files.put_aside()}.")
        return self._write_all(sent)

    def _write_all(self, sent: SentResult) -> Entry:
        values = {str(rank): self._write_value(rank, reply) for rank, reply in sent.values.items()}
        return {"states": self._write_states(sent.states), "values": values}

    def _complete(self, earlier: Entry, sent: SentResult, new: Content | None) -> Entry:
        """Store the result of a run that went on from an earlier one, with the parts that only that one has."""
        values = {
            str(rank): (reply.message.is_none and not sent.steps and earlier["values"].get(str(rank)))
            or self._write_value(rank, reply)
            for rank, reply in sent.values.items()
        }
        if new is None:
            return {"states": self._write_states(sent.states) if sent.steps else True, "values": values}
        try:
            old = checkpoint_files.load(self._files.states, thoroughly=True)
        except ValueError:  # it is damaged
            old = new
        if new[OWN_KEY]["models"] and old.keys() <= new.keys():
            return {"states": self._write_states(sent.states), "values": values}
        first, second = (old, new) if new[OWN_KEY]["models"] else (new, old)
        own = {
            **second[OWN_KEY],
            "models": list(dict.fromkeys([*second[OWN_KEY]["models"], *first[OWN_KEY]["models"]])),
        }
        own["trained"] = second[OWN_KEY]["trained"] or first[OWN_KEY]["trained"]
        return {"states": self._save({**first, **second, OWN_KEY: own}), "values": values}

    def _write_value(self, rank: int, reply: Reply[messages.StoredValue]) -> bool | str:
        if reply.message.why_not is None:
            return self._write(self._files.value(rank), lambda file: endings.copy(reply.memory, file))
        if rank == 0:
            self._note(f"Rank 0's return value could not be stored: {reply.message.why_not}.")
        return reply.message.why_not

    def _write_states(self, reply: Reply[messages.StoredStates] | str) -> bool | str:
        if isinstance(reply, str):
            return reply
        if reply.message.why_not is not None:
            return reply.message.why_not
        written = self._write(self._files.states, lambda file: endings.copy(reply.memory, file))
        if written is True or self._files.states.exists():
            return written
        # The models alone may fit, since an optimizer's state is often twice their size.
        content = _content_of(reply)
        assert content is not None
        own = content.pop(OWN_KEY)
        models = {name: content.pop(name) for name in own["models"]}
        left_out = {**own["left_out"], **dict.fromkeys(content, written)}
        if models and content and self._save({**models, OWN_KEY: {**own, "left_out": left_out}}) is True:
            return True
        return written

    def _save(self, content: Content) -> bool | str:
        return self._write(self._files.states, lambda file: checkpoint_files.save(content, file))

    def _write(self, path: Path, write: Callable[[BinaryIO], None]) -> bool | str:
        try:
            with self._files.writing(path) as file:
                write(file)
        except OSError as error:
            self.error = self.error or error
            return f"{path.name} {UNWRITTEN} ({reason(error)})"
        return True


def reason(error: OSError) -> str:
    return "the disk is full" if files.is_disk_full(error) else str(error.strerror or error)


def _content_of(reply: Reply[messages.StoredStates] | str) -> Content | None:
    """The states that a rank sent. Their tensors are mapped, and not copied."""
    if isinstance(reply, str) or reply.message.why_not is not None:
        return None
    os.lseek(reply.memory.fd, 0, os.SEEK_SET)  # on macOS, opening the path below shares this position
    return checkpoint_files.load(f"/dev/fd/{reply.memory.fd}", Path("The run's result"), checks_pieces=False)
