"""Runs the journal's blocking calls without stalling the event loop."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trio import lowlevel

QUICK_SYNC_SECS = 0.001
BURST_SECS = 0.02


async def in_thread(call: Callable[[], Any]) -> Any:
    """Run `call` in a thread and wait for its result. The wait cannot be cancelled.

    This takes 62 microseconds of CPU where `trio.to_thread.run_sync` takes 103, measured with an
    empty call. It also bypasses trio's thread limiter, so a commit never waits behind file I/O.
    No limiter is needed, because the journal runs at most one commit and one scan at a time.
    """
    task, token = lowlevel.current_task(), lowlevel.current_trio_token()
    lowlevel.start_thread_soon(
        call, lambda result: token.run_sync_soon(lowlevel.reschedule, task, result)
    )
    return await lowlevel.wait_task_rescheduled(lambda _: lowlevel.Abort.FAILED)


class AdaptiveCommitter:
    """Runs commits in a thread, or on the event loop while the disk is known to be quick.

    On a quick disk, the handover to a thread costs more than the sync. A commit therefore runs on
    the event loop if the previous commit took less than `QUICK_SYNC_SECS` and ended less than
    `BURST_SECS` ago. The first commit after a pause always runs in a thread. A disk stall can block
    the event loop only if it begins in the middle of a burst, and then only for one commit.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._quick_until = -math.inf

    def is_disk_quick(self) -> bool:
        return self._clock() < self._quick_until

    async def run(self, commit: Callable[[], Any]) -> None:
        if self.is_disk_quick():
            self.run_here(commit)
        else:
            await in_thread(partial(self.run_here, commit))

    def run_here(self, commit: Callable[[], Any]) -> None:
        began, self._quick_until = self._clock(), -math.inf
        commit()
        if (ended := self._clock()) - began < QUICK_SYNC_SECS:
            self._quick_until = ended + BURST_SECS
