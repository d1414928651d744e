"""Measures Net by itself, in more detail than the comparison in `make bench` does."""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pytest

from tests.bench.history import add_history
from tests.bench.pairs import NET_RELEASE, PRICE, Net, fresh, scratch
from tests.bench.report import Samples, figure, print_table
from tests.support.external import program

SIDES = "seller", "buyer"
HISTORIES = 100, 1000, 10_000
TRACED_TASKS = 20
SYSTEM_CALLS = {
    "Syncs": r"f(data)?sync\(",
    "Renames": r"rename\w*\(",
    "Datagrams": r"send.*AF_INET",
}


def rates(options):
    """Tasks from empty stores. A run with a journal is short, since each task slows the next."""
    workloads = {
        "Free, with no catalog or journal": ("free", 3000, True),
        "Free": ("free", 64, False),
        "Paid": ("paid", 64, False),
    }
    samples = Samples()
    for _ in range(options.repeats):
        for row, (service, count, has_no_catalog) in workloads.items():
            for at_once in (1, 16):
                with fresh(Net, options, service) as pair:
                    if has_no_catalog:
                        pair.seller("serve_free")
                        pair.buy(service, 1, 1)
                    samples[row, f"{at_once} at once"].append(pair.measure(service, count, at_once))
    samples.print("From empty stores", "Workload")


def history(options):
    """Paid tasks with a long history on one side only, which shows what each side's stores cost."""
    samples = Samples()
    for past in HISTORIES:
        for side in SIDES:
            with fresh(Net, options) as pair:
                add_history(pair, past, [side])
                for _ in range(options.repeats):
                    samples[f"{past:,}", side].append(pair.measure("paid", 5, 1))
    samples.print("Paid tasks, one at a time", "Past purchases")


def growth(options):
    """Paid tasks as real purchases pile up, to check the histories that are made by copying."""
    samples = Samples()
    with fresh(Net, options) as pair:
        for past in range(0, 300, 50):
            samples[past, "both sides"].append(pair.measure("paid", 50, 1))
    samples.print("Paid tasks, one at a time", "Real past purchases")


def crowd(options):
    """Sixteen paid tasks at once, at a seller with a long history."""
    samples = Samples()
    with fresh(Net, options) as pair:
        add_history(pair, HISTORIES[-1], ["seller"])
        samples[f"{HISTORIES[-1]:,}", "seller"].append(pair.measure("paid", 16, 16))
    samples.print("Paid tasks, 16 at once", "Past purchases")


def syscalls(options):
    """The system calls of one task."""
    strace = [program("strace"), "-D", "-f", "-qq", "-e", "trace=/^(f(data)?sync|rename.*|send.*)$"]
    rows = []
    for service in ("free", "paid"):
        with tempfile.TemporaryDirectory() as traces, scratch(options) as rig:
            pair = Net(rig, lambda side: [*strace, "-o", f"{traces}/{side}"])
            pair.start()
            pair.buy(service, 1, 1)
            skipped = {side: len(Path(traces, side).read_text()) for side in SIDES}
            pair.buy(service, TRACED_TASKS, 1)
            for side in SIDES:
                trace = Path(traces, side).read_text()[skipped[side] :]
                counts = (len(re.findall(pattern, trace)) for pattern in SYSTEM_CALLS.values())
                rows.append((service, side, *(figure(count / TRACED_TASKS) for count in counts)))
    print_table("System calls for one task", ("Service", "Side", *SYSTEM_CALLS), rows)


def start(options):
    """The time from starting a process until it serves a catalog."""
    times = []
    for _ in range(3 * options.repeats):
        with scratch(options) as rig:
            began = time.monotonic()
            seller = rig.net(NET_RELEASE)
            seller("start")
            seller("serve", services={"paid": {"price": PRICE}})
            times.append(1000 * (time.monotonic() - began))
    print_table("Start", ("", "Milliseconds"), [("Until it serves", figure(median(times)))])


def main():
    sections = {run.__name__: run for run in (rates, history, growth, crowd, syscalls, start)}
    parser = argparse.ArgumentParser(
        "python -m tests.bench.net_alone",
        description=__doc__,
        epilog="\n".join(f"{name:10}{run.__doc__}" for name, run in sections.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each row (%(default)s)")
    parser.add_argument("--directory", help="where the stores go; it must be on a disk")
    options = parser.parse_args()
    for name in options.sections:
        sections[name](options)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as missing:
        sys.exit(f"error: the benchmark {missing}")
