"""Runs a little code under a second user id, to see what another user of the machine can reach."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

UID = 65534

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can take a second user id")


def command(code):
    """Python starts as this user, since the other may not be allowed to read it."""
    prelude = f"import fcntl, json, os, socket, sys\nos.setgroups([]); os.setgid({UID}); os.setuid({UID})\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def evaluate(code):
    """What the code leaves in `result`."""
    done = subprocess.run(
        command(textwrap.dedent(code) + "\nprint(json.dumps(result))"), capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
