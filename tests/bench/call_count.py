"""Counts the files that one repeat purchase enters, and its calls from one file to another.

The two nodes are real daemons. They use mock money, and the provider sells a `command`. Of several
purchases the table shows the one with the median number of calls, so that a timer that happens to
fire during one purchase does not change the result.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.bench.report import print_table
from tests.support.daemon import TALLYNODE, Daemon, service
from tests.support.netnode import post
from tests.support.released import install_release

PURCHASES = 7
# After the reply, the nodes still acknowledge packets and commit. That work counts too.
AFTERMATH_SECS = 0.1
TRACER = Path(__file__).with_name("trace_calls.py")


def trace_purchases(program, directory):
    """Return the calls of one purchase for each role, as (caller's file, file, function)."""
    echo = service("echo", 25, command=["/bin/cat"])
    options = {"program": program, "is_released": str(program) != TALLYNODE}
    with (
        closing(Daemon(directory / "provider", [echo], **options)) as provider,
        closing(Daemon(directory / "requester", **options)) as requester,
    ):
        daemons = provider, requester
        requester.peers = [provider.as_peer()]
        python = Path(program).with_name("python")
        for daemon in daemons:
            daemon.start([python, "-P", TRACER, daemon.directory / "calls.json"])

        def buy():
            began = time.monotonic()
            order = post(requester, "/v1/buy", peer="provider", service="echo", prompt="hi")
            assert order["state"] == "completed", order
            time.sleep(AFTERMATH_SECS)
            return began, time.monotonic()

        for daemon in daemons:
            daemon.process.send_signal(signal.SIGUSR1)
        buy()
        windows = [buy() for _ in range(PURCHASES)]
        for daemon in reversed(daemons):
            daemon.stop()
    return {daemon.name: _median_purchase(daemon, windows) for daemon in daemons}


def _median_purchase(daemon, windows):
    calls = json.loads((daemon.directory / "calls.json").read_bytes())
    purchases = [
        [tuple(call) for at, *call in calls if began <= at < ended] for began, ended in windows
    ]
    return sorted(purchases, key=len)[len(purchases) // 2]


def _across_files(calls):
    return [(caller, file, name) for caller, file, name in calls if caller not in (None, file)]


def print_totals(traces):
    rows = [
        (
            role,
            len({file for _, file, _ in calls}),
            len({(file, name) for _, file, name in calls}),
            len(calls),
            len(_across_files(calls)),
        )
        for role, calls in traces.items()
    ]
    headings = "Role", "Files entered", "Functions", "Calls", "Calls across files"
    print_table("One repeat purchase", headings, rows)


def print_details(role, calls, prefix):
    entries = {file: Counter() for _, file, _ in calls if file.startswith(prefix)}
    for _, file, name in _across_files(calls):
        if file in entries:
            entries[file][name] += 1
    rows = [
        (file, names.total(), ", ".join(f"{name} {count}" for name, count in names.most_common()))
        for file, names in sorted(entries.items())
    ]
    print_table(f"The {role}'s files", ("File", "Calls from other files", "Functions"), rows)


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.call_count", description=__doc__)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--released", action="store_true", help="measure the last release")
    subject.add_argument("--program", default=TALLYNODE, help="measure this `tallynode` command")
    parser.add_argument(
        "--files", nargs="?", const="", metavar="PREFIX", help="list the files under this path"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        program = install_release(directory / "release") if options.released else options.program
        traces = trace_purchases(program, directory)
    if options.files is not None:
        for role, calls in traces.items():
            print_details(role, calls, options.files)
    print_totals(traces)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as missing:
        sys.exit(f"error: this measurement {missing}")
