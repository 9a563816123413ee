"""Runs one exported script after another in the same processes, since starting those takes most of the time."""

import os
import pathlib
import runpy
import sys

for folder in map(pathlib.Path, sys.argv[1:]):
    print("running", folder.name, flush=True)
    before, modules = list(sys.path), set(sys.modules)
    os.chdir(folder)
    sys.argv[:], sys.path[:] = [str(folder / "train.py"), "--run-dir", "run"], [str(folder), *before]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.path[:] = before
    for name in sys.modules.keys() - modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
