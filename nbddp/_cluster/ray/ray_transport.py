"""A byte stream to an agent through a Ray actor, which starts the agent and carries its input and output.

Ray itself tells when either side has died, so there are no heartbeats, and an idle stream makes no call to Ray.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
from concurrent.futures import Future, wait
from typing import Any

import ray

from nbddp._cluster.nodes import frames


def job_id() -> str | None:
    return ray.get_runtime_context().get_job_id() if ray.is_initialized() else None


def carrier_class() -> Any:
    """Made here, so that it travels by value: a node needs no nbddp."""

    class Carrier:
        def start(self, boot: str) -> dict[str, Any]:
            import platform
            import subprocess
            import sys
            import tempfile

            env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}  # Ray's own
            env["PYTHONPATH"] = os.pathsep.join(filter(os.path.exists, sys.path))  # with the runtime_env's modules
            self.printed = tempfile.TemporaryFile()  # noqa: SIM115
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.printed}
            self.agent: Any = subprocess.Popen([sys.executable, "-c", boot], env=env, **pipes)
            return {
                "host": platform.node(),
                "address": ray.util.get_node_ip_address(),
                "node": ray.get_runtime_context().get_node_id(),
                "gpus": sorted(map(str, ray.get_gpu_ids())),
            }

        def write(self, data: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):  # `read` tells
                self.agent.stdin.write(data)
                self.agent.stdin.flush()

        def read(self) -> bytes | str:
            """Text once the agent has ended: the last that it printed."""
            if data := self.gather(self.agent.stdout.fileno()):
                return data
            self.printed.seek(0)
            return self.printed.read()[-4000:].decode(errors="replace")

        @staticmethod
        def gather(fd: int) -> bytes:
            """Wait for data. While much of it comes, take up to 16 MiB, since each call costs a millisecond."""
            parts, poll = [os.read(fd, 1 << 20)], select.poll()
            poll.register(fd, select.POLLIN)
            while len(parts[-1]) >= 1 << 15 and sum(map(len, parts)) < 1 << 24 and poll.poll(2):
                parts.append(os.read(fd, 1 << 20))
            return b"".join(parts)

    return Carrier


class RayTransport:
    def __init__(self, actor: Any) -> None:
        self.fault = ""  # Ray's, as opposed to the agent's own end
        self._actor, self._job, self._last_words = actor, job_id(), ""
        self._over: Future[None] = Future()
        self._lock = threading.Lock()
        (self.reading, downstream), (upstream, self.writing) = os.pipe(), os.pipe()
        for pipe in (downstream, upstream):
            frames.widen(pipe)
        for carry, pipe in ((self._carry_up, upstream), (self._carry_down, downstream)):
            threading.Thread(target=self._carry, args=[carry, pipe], name="nbddp-ray", daemon=True).start()

    def _carry(self, carry: Any, pipe: int) -> None:
        try:
            carry(pipe)
        except ray.exceptions.RayActorError:
            self.fail("its node died, or Ray's worker there did.")
        except Exception as error:
            self.fail(f"Ray reports {type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}")
        finally:
            os.close(pipe)

    def _carry_up(self, pipe: int) -> None:
        gather = carrier_class().gather
        while (data := gather(pipe)) and not self._over.done():
            self._call("write", data)

    def _carry_down(self, pipe: int) -> None:
        while isinstance(data := self._call("read"), bytes):
            frames.write(pipe, [data])
        self._last_words = data or ""

    def _call(self, method: str, *arguments: bytes) -> Any:
        """None once it is over. No thread may be inside Ray as that is shut down, so this waits outside it."""
        if not self._over.done() and self._job != job_id():
            self.fail("the connection to Ray was shut down")
        if self._over.done():
            return None
        answer = getattr(self._actor, method).remote(*arguments).future()
        wait([answer, self._over], return_when="FIRST_COMPLETED")
        return None if self._over.done() else answer.result()

    def fail(self, why: str) -> None:
        with self._lock:
            if not self._over.done():
                self.fault = why
                self._over.set_result(None)

    def last_words(self) -> str:
        return self._last_words.strip()

    def close(self) -> None:
        self.fail("")
