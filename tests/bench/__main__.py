"""Measures tallynode beside Net, by the method in docs/reference/performance.md."""

import argparse
import os
import resource
import sys
import tempfile
import time

import pytest

from tests.bench.crowd import crowd
from tests.bench.empty import WORKLOADS, empty
from tests.bench.floors import floors
from tests.bench.live import live
from tests.bench.real_money import chain
from tests.bench.report import print_table
from tests.bench.sandbox import sandbox
from tests.bench.scenarios import history, idle, status, unresolved
from tests.bench.startup import startup

DEFAULT = floors, empty, chain, startup, idle, history
SCENARIOS = {
    scenario.__name__: scenario for scenario in (*DEFAULT, sandbox, status, unresolved, crowd, live)
}


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def _names_help():
    def line(name, text):
        return f"  {name:12}{text}"

    others = [scenario for scenario in SCENARIOS.values() if scenario not in DEFAULT]
    return "\n".join(
        [
            "The scenarios of a default run:",
            *(line(scenario.__name__, scenario.__doc__) for scenario in DEFAULT),
            "The scenarios that run only when --only names them:",
            *(line(scenario.__name__, scenario.__doc__) for scenario in others),
            "The rows of `empty`, which --only also takes:",
            *(line(name, workload.title) for name, workload in WORKLOADS.items()),
        ]
    )


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m tests.bench",
        description=__doc__,
        epilog=_names_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, chart = parser.add_argument, os.path.join(tempfile.gettempdir(), "tallynode-history.svg")
    add(
        "--only",
        choices=[*SCENARIOS, *WORKLOADS],
        nargs="+",
        default=[scenario.__name__ for scenario in DEFAULT],
        metavar="NAME",
        help="the scenarios or rows to run",
    )
    add("--without-net", dest="with_net", action="store_false", help="measure only tallynode")
    add("--repeats", type=positive, default=5, help="runs of each row (%(default)s)")
    add(
        "--tasks",
        type=positive,
        default=160,
        help="tallynode's tasks in a run of one at a time, or a quarter of those in a run of 16 at"
        " once (%(default)s)",
    )
    add(
        "--net-tasks",
        type=positive,
        default=8,
        help="Net's tasks in a run of one at a time, or half of those in a run of 16 at once"
        " (%(default)s)",
    )
    add("--warm-up", type=int, default=10_000, help="most untimed tasks of a pair (%(default)s)")
    add("--history", type=positive, default=1_000_000, help="most past purchases (%(default)s)")
    add("--directory", help="where the stores go (the temporary directory); it must be on a disk")
    add("--chart", default=chart, help="where throughput against history is drawn (%(default)s)")
    options = parser.parse_args()
    if options.history < 100:
        parser.error("--history must be at least 100")
    if not options.with_net and {"status", "crowd"} & set(options.only):
        parser.error("the scenarios status and crowd need Net")
    return options


def main():
    options = parse_options()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"Median (range) of {options.repeats} runs; CPU is per task or call.")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start.")
    summary = []
    for name in dict.fromkeys("empty" if name in WORKLOADS else name for name in options.only):
        began = time.monotonic()
        summary += SCENARIOS[name](options)
        print(f"\nThe scenario `{name}` took {time.monotonic() - began:.0f} s.")
    if summary:
        print_table("Summary", ("", "Measured"), summary)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as missing:
        sys.exit(f"error: the benchmark {missing}")
