"""The command line, and the report."""

from __future__ import annotations

import argparse
import itertools
import textwrap

from nbddp._cluster import machine
from nbddp._doctor import surroundings, trial


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nbddp", description="Check this machine, with a real launch.")
    parser.add_argument("command", choices=["doctor"])
    parser.add_argument("--timeout", type=float, default=90, metavar="SECONDS", help="for the launch (default: 90)")
    patience = parser.parse_args().timeout

    gpus = list(range(len(machine.visible_gpus())))
    checks = surroundings.versions(), surroundings.gpus(), surroundings.limits(), surroundings.widgets()
    problems = 0
    for finding in itertools.chain(*checks, trial.launch(len(gpus) or 2, gpus or None, patience)):
        problems += finding.fails
        text = finding.text + f"\nFix: {finding.fix}" * bool(finding.fix)
        verdict = "PROBLEM" if finding.fails else "note" if finding.fix else "ok"
        print(f"{verdict:<9}{finding.topic:<12}{textwrap.indent(text, ' ' * 21).lstrip()}", flush=True)
    print(f"\n{problems} problem{'s' * (problems > 1)}." if problems else "\nnbddp works here.")
    return int(problems > 0)
