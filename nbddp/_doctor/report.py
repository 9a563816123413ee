"""The command line, and the report."""

from __future__ import annotations

import argparse
import itertools
import textwrap

from nbddp._devices import visible
from nbddp._doctor import environment, full, trial


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nbddp", description="Check this machine, with a real launch.")
    parser.add_argument("command", choices=["doctor"])
    parser.add_argument("--timeout", type=float, default=90, metavar="SECONDS", help="for the launch (default: 90)")
    parser.add_argument("--full", action="store_true", help="also check memory, copies and recovery on the GPUs")
    parser.add_argument("--width", type=int, default=768, help="of the model that --full trains (default: 768)")
    arguments = parser.parse_args()
    if arguments.width <= 0 or arguments.width % 4:
        parser.error(f"--width must be a multiple of 4 above 0, not {arguments.width}")
    patience = arguments.timeout

    gpus = list(range(len(visible.devices())))
    checks = environment.versions(), environment.gpus(), environment.limits(), environment.widgets()
    problems = 0
    more = full.checks(arguments.width, patience) if arguments.full else ()
    for finding in itertools.chain(*checks, trial.launch(len(gpus) or 2, gpus or None, patience), more):
        problems += finding.fails
        text = finding.text + (f"\nFix: {finding.fix}" if finding.fix else "")
        verdict = "PROBLEM" if finding.fails else "note" if finding.fix else "ok"
        print(f"{verdict:<9}{finding.topic:<12}{textwrap.indent(text, ' ' * 21).lstrip()}", flush=True)
    print(f"\n{problems} problem{'s' if problems > 1 else ''}." if problems else "\nnbddp works here.")
    print("For a bug report, set NBDDP_LOG=nbddp.log and launch again: each process writes its story to that file.")
    return int(problems > 0)
