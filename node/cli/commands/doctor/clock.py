"""Checks the clock, which decides when quotes expire and on which day spending counts."""

import ctypes
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tallynode.journal.database import log_of
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning

# Linux fixes these numbers.
_TIME_ERROR = 5
_TIMEX_BYTES = 256  # This is larger than struct timex on any architecture.

# These limits are tallynode's own.
EARLIEST = 1_767_225_600  # 2026-01-01, before any release.
MAX_STEP_BACK_SECS = 60

_FIX = "Turn on time synchronisation, for example with `timedatectl set-ntp true`."


def is_synchronised() -> bool | None:
    """Ask the kernel about the clock. Returns None if it refuses, as in some containers."""
    # With no mode bit set, adjtimex only reads.
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))
    return None if state < 0 else state != _TIME_ERROR


def check_clock(journal: Path) -> Iterator[Finding]:
    now = time.time()
    reading = time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(now))
    writes = [os.path.getmtime(path) for path in (journal, log_of(journal)) if os.path.exists(path)]
    if now < EARLIEST:
        yield problem("clock", f"the clock reads {reading}, which is in the past", _FIX)
    elif (behind := max(writes, default=now) - now) > MAX_STEP_BACK_SECS:
        detail = f"the clock reads {reading}, {behind:,.0f} s before the journal was last written"
        yield problem("clock", detail, _FIX)
    elif (synchronised := is_synchronised()) is False:
        detail = (
            f"the clock reads {reading} and is not synchronised; if it drifts, quotes are refused"
        )
        yield warning("clock", detail, _FIX)
    else:
        state = "synchronised" if synchronised else "the kernel does not say if it is synchronised"
        yield ok("clock", f"{reading}; {state}")
