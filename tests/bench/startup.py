"""The time of whole commands, from the start of the process to its exit."""

import os
import resource
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

from tests.bench.pairs import PROMPT, Tallynode, fresh, in_turn
from tests.bench.report import figure, print_table, ratio, spread
from tests.support.daemon import TALLYNODE

ROUNDS_PER_REPEAT = 8
BASELINE, BUY = "python -c pass", "tallynode buy"


def _milliseconds(command, environment):
    """Run a command, and return its time on the clock and its CPU time."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    before = clocks()
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return [1000 * (end - start) for start, end in zip(before, clocks(), strict=True)]


def startup(options):
    """Whole commands, such as `tallynode buy`, beside a bare interpreter."""
    on_clock, cpu = defaultdict(list), defaultdict(list)
    with fresh(Tallynode, options) as pair:
        tallynode = TALLYNODE, "--config", pair.buyer.config
        commands = {
            BASELINE: [sys.executable, "-c", "pass"],
            BUY: [*tallynode, "buy", "seller", "paid", PROMPT],
            "tallynode status": [*tallynode, "status"],
            "tallynode --help": [TALLYNODE, "--help"],
        }
        # An installation has its bytecode compiled, whatever this shell says about writing it.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(pair.buyer.marks)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for command in commands.values():
            _milliseconds(command, environment)
        for number in range(ROUNDS_PER_REPEAT * options.repeats):
            for name in in_turn(list(commands), number):
                elapsed, spent = _milliseconds(commands[name], environment)
                on_clock[name].append(elapsed)
                cpu[name].append(spent)
    rows = [(f"`{name}`", spread(on_clock[name]), figure(median(cpu[name]))) for name in commands]
    print_table("Whole commands", ("Command", "Milliseconds", "Its own CPU ms"), rows)
    times = ratio(on_clock[BUY], on_clock[BASELINE], "a bare interpreter")
    return [(f"`{BUY}`, the whole command", times)]
