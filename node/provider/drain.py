"""Stopping with as few tasks cut short as the operator has patience for."""

from contextlib import suppress

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.support.aio import move_on_when

RECORD_SECS = 5.0
LINGER_SECS = 1.0  # After a drain, so that buyers who poll can read how their tasks ended.


async def drain(
    book: AdmissionStore, runner: TaskLauncher, seconds: float, hurry: trio.Event
) -> None:
    """Admit nothing more, and give running tasks so many `seconds`, or until `hurry`."""
    book.stopping = True
    with suppress(JournalUnavailable):
        await book.change(lambda draft: None)  # Claims that are queued come first.
    if not runner.active:
        return
    with trio.move_on_after(seconds):
        async with move_on_when(hurry):
            await runner.wait_idle()
    runner.interrupt_all()
    with trio.move_on_after(RECORD_SECS):  # What cannot be written, the next start records.
        await runner.wait_idle()
    with trio.move_on_after(LINGER_SECS):
        await hurry.wait()
