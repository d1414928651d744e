"""Signs of life for systemd's watchdog, sent only while there is life."""

from collections.abc import Awaitable, Callable

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.writer import Journal
from tallynode.node.support.sd_notify import Notifier

STATUS_SECS = 2.0
FEEDS_PER_PERIOD = 4


async def feed(
    notifier: Notifier, is_alive: Callable[[], Awaitable[bool]], status: Callable[[], str]
) -> None:
    """It runs on the event loop, so a blocked loop starves the watchdog too."""
    pause = min(STATUS_SECS, notifier.watchdog_secs / FEEDS_PER_PERIOD or STATUS_SECS)
    while notifier.is_heard:
        await trio.sleep(pause)
        if await is_alive():
            notifier.alive(status())


async def writer_answers(journal: Journal) -> bool:
    """Never returns behind a sync that hangs: the deadline is the watchdog's own."""
    try:
        await journal.write(lambda db: None)
    except JournalUnavailable:
        # A refused write is an answer, and no restart empties a disk. A full queue is none.
        return journal.failure is not None
    return True
