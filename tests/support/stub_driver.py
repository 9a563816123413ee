"""Builds `stub_driver.c`, for a folder that is then put on LD_LIBRARY_PATH."""

import pathlib
import subprocess


def build(folder, names=("libnvidia-ml.so.1",)):
    source = pathlib.Path(__file__).with_suffix(".c")
    for name in names:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source]
        subprocess.run(command, check=True, timeout=60)
