"""Picking up what was unfinished: after a restart, after a failed commit, and as time passes."""

import logging
from contextlib import suppress
from typing import NoReturn

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Key, Phase
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.provider import events as on
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.errors import Malformed

log = logging.getLogger(__name__)

SWEEP_EVERY_SECS = 0.5
SWEEP_BATCH = 50  # Small, so that a sale queued behind a sweep is not kept waiting.


async def recover(book: AdmissionStore) -> None:
    """Once, before any request is taken: only work outside the daemon can still be running."""

    def restart(draft: Transaction) -> int:
        cut_short = [
            it for it in admissions.at_stake(draft.db) if it.phase in (Phase.RUNNING, Phase.PAID)
        ]
        return sum(draft.apply(it, on.Restarted()).phase is not Phase.RUNNING for it in cut_short)

    if count := await book.change(restart):
        log.warning("%d task(s) were interrupted by the last stop; see `unresolved`", count)


async def sweep(book: AdmissionStore) -> NoReturn:
    """Drop unpaid reservations, refund paid ones and retire results, once their time is up."""
    damaged: set[Key] = set()  # Passed over, so that they do not hold up the rest.

    def due(db: Db) -> list[Key]:
        keys = admissions.due(db, book.now(), SWEEP_BATCH + len(damaged))
        return [key for key in keys if key not in damaged]

    def sweep_batch(draft: Transaction) -> None:
        for key in due(draft.db):
            try:
                draft.apply(draft.require(key), on.Due())
            except (Malformed, Refused) as error:
                damaged.add(key)
                log.error("task %r of %s is damaged; run `verify`: %s", key[1], key[0], error)

    while True:
        with suppress(JournalUnavailable):
            while book.read(due):
                await book.change(sweep_batch)
        await trio.sleep(SWEEP_EVERY_SECS)
