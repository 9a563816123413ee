"""The kernel's answers to a page that has missed a cell's output, with whichever ipykernel is installed."""

import os
import uuid

from jupyter_client import KernelManager
from kernels import TIMEOUT

# With no torch, so that the kernel starts fast.
CELL = """
import os, nbddp
from nbddp._notebook import shell
from nbddp._notebook.lab import tap

print("before", flush=True)
tap.keep(shell.Cell())
view = display("first", display_id=True)
view.update("second")
line = 0
while not os.path.exists("end"):
    print(line := line + 1, flush=True)
raise ValueError("the end")
"""


def test_an_answer_and_the_later_messages_are_the_whole_output_and_the_kernel_still_exits(tmp_path):
    env = {**os.environ, "JPY_SESSION_NAME": "a.ipynb", "NBDDP_WARM": "0", "IPYTHONDIR": str(tmp_path)}
    manager = KernelManager(connection_file=str(tmp_path / f"kernel-{uuid.uuid4()}.json"), ip="127.0.0.1")
    manager.start_kernel(cwd=str(tmp_path), env=env, extra_arguments=["--log-level=ERROR"])
    client, process = manager.client(), manager.provisioner.process

    def until(is_last):
        messages = [client.get_iopub_msg(timeout=TIMEOUT)]
        while not is_last(messages[-1]):
            messages.append(client.get_iopub_msg(timeout=TIMEOUT))
        return messages

    def ask():
        request = client.session.msg("kernel_info_request", {})
        request["header"]["nbddp"] = {"since": 0}
        client.control_channel.send(request)
        *_, answer = until(lambda each: each["msg_type"] == "nbddp_cells" and each["parent_header"])
        (cell,) = answer["content"]["cells"]
        return cell

    def printed(messages):
        return "".join(content["text"] for kind, content in messages if kind == "stream").split()

    try:
        client.start_channels(), client.wait_for_ready(TIMEOUT)
        request = client.session.msg("execute_request", {"code": CELL, "silent": False}, metadata={"cellId": "a"})
        client.shell_channel.send(request)
        until(lambda each: "20\n" in each["content"].get("text", ""))
        cell = ask()
        (tmp_path / "end").touch()
        later = until(lambda each: each["content"].get("execution_state") == "idle")
        assert (cell["cell"], cell["source"], cell["count"], cell["busy"]) == ("a", CELL, 1, True)
        assert [each["data"] for kind, each in cell["messages"] if kind == "display_data"] == [
            {"text/plain": "'second'"}
        ]
        lines = printed([*cell["messages"], *((each["msg_type"], each["content"]) for each in later)])
        assert lines == ["before", *map(str, range(1, len(lines)))]

        cell = ask()
        assert (
            not cell["busy"] and printed(cell["messages"]) == lines and cell["messages"][-1][1]["evalue"] == "the end"
        )
        client.shutdown()
        assert process.wait(TIMEOUT) == 0
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
