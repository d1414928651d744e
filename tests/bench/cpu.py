"""Processor time and memory of other processes."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def process_tree(pid):
    """Return the process and all its living descendants."""
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children[parent].append(int(stat.parent.name))
    members = [pid]
    for member in members:
        members += children[member]
    return members


def cpu_seconds(pids):
    # This is the clock id that clock_getcpuclockid(3) returns. /proc counts only in hundredths.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def reaped_cpu_seconds(pids):
    """Return the time of these processes' children that have ended, to a hundredth of a second."""
    stats = (Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split() for pid in pids)
    return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6
