"""The changes to admissions that no request causes: those after a restart, and at deadlines."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Key, Phase, Terms
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import NEVER, SECOND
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
            for admission in admissions.in_progress(transaction.db)
            if admission.phase in (Phase.RUNNING, Phase.PAID)
        ]
        return sum(admission.phase is not Phase.RUNNING for admission in restarted)

    if count := await store.change(restart):
        log.warning("%d task(s) were interrupted by the last stop; see `unresolved`", count)


async def shorten_deadlines(store: AdmissionStore, offered: Iterable[Terms]) -> None:
    """Let no unresolved task wait longer from now than its service's current terms say.

    An earlier refund cannot harm the requester. A task that has no deadline is not given one.
    """

    def late(service: str, deadline: int, db: Db) -> list[Key]:
        return admissions.refunded_after(db, service, deadline, SWEEP_BATCH)

    def shorten_batch(service: str, deadline: int, transaction: Transaction) -> None:
        for key in late(service, deadline, transaction.db):
            transaction.apply(transaction.require(key), on.DeadlineShortened(deadline))

    longest: dict[str, int] = {}  # Several revisions of one service may be on offer.
    for terms in offered:
        service, secs = terms.offer.service_id, terms.executor_spec.refund_unresolved_after_secs
        longest[service] = max(longest.get(service, 0), secs or 0)
    try:
        for service, secs in longest.items():
            deadline = min(store.now() + secs * SECOND, NEVER)
            while store.read(partial(late, service, deadline)):
                await store.change(partial(shorten_batch, service, deadline))
    except (JournalUnavailable, Malformed, Refused) as error:
        log.warning(
            "unresolved tasks keep their earlier deadlines until the next reload: %s", error
        )


async def sweep(store: AdmissionStore) -> NoReturn:
    """Drop reservations, refund unused and unresolved payments, and retire results, when due."""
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
