"""Finding and ending every process that a node started, even one that has detached itself.

Each child starts with a mark, which is a number stored as the child's soft limit on file locks.
Linux has not enforced that limit since version 2.4, so the number has no effect. Every descendant
inherits the mark, even after `setsid` or with a cleared environment, and /proc shows it. So the
daemon needs no list of process ids, which could be out of date at the moment of a crash.

From the top, a mark's bits are a 1, then a bit that says whether the process is in a sandbox, then
39 bits of a hash of the node's directory, then the 22 bits of the daemon's process id. The process
id stops the guardian of a dead daemon from ending the tasks of the next daemon. A process in a
sandbox cannot change its mark.

The guardian runs this file as a script, so it imports only the standard library.
"""

import ctypes
import hashlib
import os
import re
import resource
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Fixed by Linux.
RLIMIT_LOCKS = 10
PID_BITS = 22
_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434

# Chosen by tallynode.
_MARKED = 1 << 62
CONFINED = 1 << 61
ORPHAN_GRACE_SECS = 0.4
KILL_WAIT_SECS = 5.0
_POLL_SECS = 0.02
_LIMIT_LINE = re.compile(rb"^Max file locks +(\d+)", re.MULTILINE)
LIBC = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """Return the result of a function of `LIBC`, or raise OSError if the function failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def system_call(*arguments: int | bytes) -> int:
    """Make a system call by its number. Bytes are passed as a pointer."""
    words = (each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments)
    return checked(LIBC.syscall(*words))


def pidfd_open(pid: int) -> int:
    """Do what `os.pidfd_open` does. Some builds of Python, such as conda-forge's, lack it."""
    return system_call(_PIDFD_OPEN, pid, 0)


def node_marks(directory: Path) -> range:
    """Return the marks of every daemon that runs, or ever ran, in this directory."""
    status = directory.stat()
    place = b"%d:%d:%b" % (status.st_dev, status.st_ino, os.fsencode(directory.resolve()))
    name = int.from_bytes(hashlib.blake2s(place, digest_size=5).digest())
    first = (_MARKED | name << PID_BITS) & ~CONFINED
    return range(first, first + (1 << PID_BITS))


def is_confined(pid: int) -> bool:
    """Whether the process is in the sandbox of any node. Raises OSError if Linux does not say."""
    mark = resource.prlimit(pid, RLIMIT_LOCKS)[0]
    return mark // CONFINED == (_MARKED | CONFINED) // CONFINED


@contextmanager
def marking(mark: int) -> Iterator[None]:
    """Give the mark to every process that is started inside the block.

    The block must not `await`, because another task could then start a process and mark it too.
    """
    soft, hard = resource.getrlimit(RLIMIT_LOCKS)
    resource.setrlimit(RLIMIT_LOCKS, (mark, hard))
    try:
        yield
    finally:
        resource.setrlimit(RLIMIT_LOCKS, (soft, hard))


def end_marked(marks: range, grace_secs: float) -> str:
    """Send SIGTERM, and later SIGKILL, to the marked processes, and block until they are gone.

    Returns a report for the log, which is empty if there was no such process.
    """
    found = alive = _signal_marked(marks, signal.SIGTERM)
    kill_at = time.monotonic() + grace_secs
    empty_scans = 0 if alive else 1
    # A scan can miss the child of a process that forks and exits meanwhile, so two scans in a row
    # must find nothing.
    while empty_scans < 2 and time.monotonic() < kill_at + KILL_WAIT_SECS:
        time.sleep(_POLL_SECS)
        alive = _signal_marked(marks, signal.SIGKILL if time.monotonic() >= kill_at else 0)
        found = found | alive
        empty_scans = 0 if alive else empty_scans + 1
    reports = [
        f"{verb} {len(pids)} process(es): {' '.join(map(str, sorted(pids)[:20]))}"
        for verb, pids in (("ended", found - alive), ("could not end", alive))
        if pids
    ]
    return "; ".join(reports)


def process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _signal_marked(marks: range, number: int) -> set[int]:
    return {
        pid
        for pid in process_ids()
        if pid != os.getpid() and _has_mark(pid, marks) and _signal(pid, marks, number)
    }


def _has_mark(pid: int, marks: range) -> bool:
    try:
        with open(f"/proc/{pid}/limits", "rb", buffering=0) as file:
            match = _LIMIT_LINE.search(file.read())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    return match is not None and int(match[1]) & ~CONFINED in marks


def _signal(pid: int, marks: range, number: int) -> bool:
    """Signal the process if it is alive and marked, and return whether it was.

    Linux may have given the id to a new process since the scan. A pidfd refers to one process for
    good, so the mark is read again after the pidfd is open, and the signal goes through the pidfd.
    """
    try:
        pidfd = pidfd_open(pid)
    except (FileNotFoundError, ProcessLookupError):
        return False
    try:
        exited = select.poll()
        exited.register(pidfd, select.POLLIN)
        if not _has_mark(pid, marks) or exited.poll(0):
            return False
        with suppress(PermissionError, ProcessLookupError):
            system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)
        return True
    finally:
        os.close(pidfd)


if __name__ == "__main__":
    orphaned = int(sys.argv[1])
    if report := end_marked(range(orphaned, orphaned + 1), ORPHAN_GRACE_SECS):
        print(f"tallynode: the daemon died with tasks running; {report}", file=sys.stderr)
