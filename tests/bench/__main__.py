"""Measures tallynode beside Net, by the method in docs/reference/performance.md."""

import argparse
import os
import resource
import sys
import tempfile

import pytest

from tests.bench.crowd import crowd
from tests.bench.floors import floors
from tests.bench.live import live
from tests.bench.report import print_table
from tests.bench.sandbox import sandbox
from tests.bench.scenarios import empty, history, idle, status, unresolved

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (floors, empty, history, status, idle, unresolved, crowd, sandbox, live)
}


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    add, chart = parser.add_argument, os.path.join(tempfile.gettempdir(), "tallynode-history.svg")
    add("--only", choices=SCENARIOS, nargs="+", default=SCENARIOS, help="the scenarios to run")
    add("--repeats", type=positive, default=5, help="runs of each row (%(default)s)")
    add("--tasks", type=positive, default=64, help="tasks in a run from empty (%(default)s)")
    add("--history", type=positive, default=1_000_000, help="most past purchases (%(default)s)")
    add("--directory", help="where the stores go (the temporary directory); it must be on a disk")
    add("--chart", default=chart, help="where throughput against history is drawn (%(default)s)")
    options = parser.parse_args()
    if options.history < 100:
        parser.error("--history must be at least 100")
    return options


def main():
    options = parse_options()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"Median (range) of {options.repeats} runs; CPU is per task or call.")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start.")
    verdicts = [verdict for name in options.only for verdict in SCENARIOS[name](options)]
    print_table("Targets", ("", "Measured", "Target", ""), verdicts)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as missing:
        sys.exit(f"error: the benchmark {missing}")
