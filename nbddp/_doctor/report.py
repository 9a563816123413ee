"""The command line, and the report."""

from __future__ import annotations

import argparse
import itertools
import textwrap
from collections.abc import Iterator

from nbddp._devices import visible
from nbddp._doctor import environment, full, on_a_cluster, trial
from nbddp._doctor.environment import Finding


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m nbddp", description="Check this machine or a cluster, with a real launch."
    )
    parser.add_argument("command", choices=["doctor"])
    parser.add_argument("--timeout", type=float, default=90, metavar="SECONDS", help="for the launch (default: 90)")
    parser.add_argument("--full", action="store_true", help="also check memory, copies and recovery on the GPUs")
    parser.add_argument("--width", type=int, default=768, help="of the model that --full trains (default: 768)")
    parser.add_argument("--cluster", metavar="CALL", help="""check that instead, as in 'SSHCluster(["gpu1"])'""")
    parser.add_argument("--nprocs", type=int, help="the ranks on each node of the cluster")
    parser.add_argument("--cpu", action="store_true", help="ask the cluster for no GPU")
    arguments = parser.parse_args()
    if arguments.width <= 0 or arguments.width % 4:
        parser.error(f"--width must be a multiple of 4 above 0, not {arguments.width}")
    if arguments.cluster is None and (arguments.nprocs is not None or arguments.cpu):
        parser.error("--nprocs and --cpu are for --cluster")
    if arguments.cluster is not None and arguments.full:
        parser.error("--full checks the machine that it runs on. Run it on a node, without --cluster")
    try:
        findings = _of_this_machine(arguments) if arguments.cluster is None else _of_a_cluster(arguments)
    except (TypeError, OSError, ImportError) as error:
        parser.error(str(error))
    problems = 0
    for finding in findings:
        problems += finding.fails
        text = finding.text + (f"\nFix: {finding.fix}" if finding.fix else "")
        verdict = "PROBLEM" if finding.fails else "note" if finding.fix else "ok"
        print(f"{verdict:<9}{finding.topic:<12}{textwrap.indent(text, ' ' * 21).lstrip()}", flush=True)
    print(f"\n{problems} problem{'s' if problems > 1 else ''}." if problems else "\nnbddp works here.")
    print("For a bug report, set NBDDP_LOG=nbddp.log and launch again: each process writes its story to that file.")
    return int(problems > 0)


def _of_this_machine(arguments: argparse.Namespace) -> Iterator[Finding]:
    gpus, patience = list(range(len(visible.devices()))), arguments.timeout
    checks = environment.versions(), environment.gpus(), environment.limits(), environment.widgets()
    more = full.checks(arguments.width, patience) if arguments.full else ()
    return itertools.chain(*checks, trial.launch(len(gpus) or 2, gpus or None, patience), more)


def _of_a_cluster(arguments: argparse.Namespace) -> Iterator[Finding]:
    cluster = on_a_cluster.parse(arguments.cluster)
    checks = on_a_cluster.checks(cluster, arguments.nprocs, arguments.timeout, on_the_cpu=arguments.cpu)
    return itertools.chain(environment.versions(), checks)
