"""The changes to admissions that no request causes: those after a restart, and at deadlines."""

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
SWEEP_BATCH = 50  # This is small, so that a sale which is queued behind a sweep waits little.


async def recover(store: AdmissionStore) -> None:
    """Record what the last stop cut short. Only work outside the daemon can still be running."""

    def restart(transaction: Transaction) -> int:
        restarted = [
            transaction.apply(admission, on.Restarted())
            for admission in admissions.at_stake(transaction.db)
            if admission.phase in (Phase.RUNNING, Phase.PAID)
        ]
        return sum(admission.phase is not Phase.RUNNING for admission in restarted)

    if count := await store.change(restart):
        log.warning("%d task(s) were interrupted by the last stop; see `unresolved`", count)


async def sweep(store: AdmissionStore) -> NoReturn:
    """Drop unpaid reservations, refund paid ones and retire results, once their time is up."""
    damaged: set[Key] = set()  # These are skipped, so that they do not hold up the others.

    def due(db: Db) -> list[Key]:
        keys = admissions.due(db, store.now(), SWEEP_BATCH + len(damaged))
        return [key for key in keys if key not in damaged]

    def sweep_batch(transaction: Transaction) -> None:
        for key in due(transaction.db):
            try:
                transaction.apply(transaction.require(key), on.Due())
            except (Malformed, Refused) as error:
                damaged.add(key)
                log.error("task %r of %s is damaged; run `verify`: %s", key[1], key[0], error)

    while True:
        with suppress(JournalUnavailable):
            while store.read(due):
                await store.change(sweep_batch)
        await trio.sleep(SWEEP_EVERY_SECS)
