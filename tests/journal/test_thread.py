"""A sync holds up the event loop only while the disk is known to be quick."""

import threading

import pytest

from tallynode.journal.thread import BURST_SECS, QUICK_SYNC_SECS, AdaptiveCommitter


class Disk:
    def __init__(self):
        self.now = 0.0
        self.committer = AdaptiveCommitter(lambda: self.now)

    async def is_on_loop(self, takes=QUICK_SYNC_SECS / 2):
        threads = []

        def commit():
            threads.append(threading.current_thread())
            self.now += takes

        await self.committer.run(commit)
        return threads == [threading.current_thread()]


async def test_only_a_burst_of_quick_syncs_runs_on_the_loop():
    disk = Disk()
    assert [await disk.is_on_loop() for _ in range(3)] == [False, True, True]
    disk.now += BURST_SECS
    assert not await disk.is_on_loop()
    assert await disk.is_on_loop(takes=5)
    assert [await disk.is_on_loop(takes=2 * QUICK_SYNC_SECS) for _ in range(2)] == [False, False]


async def test_a_failed_commit_is_raised_and_sends_the_next_to_the_thread():
    disk = Disk()
    for _ in ("in the thread", "on the loop"):
        with pytest.raises(ZeroDivisionError):
            await disk.committer.run(lambda: 1 / 0)
        assert not await disk.is_on_loop()
