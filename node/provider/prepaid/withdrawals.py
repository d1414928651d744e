"""Returns a balance to its requester's wallet, when the requester asks or has long been gone.

A withdrawal is an admission that the balance pays for, and that owes a refund of its whole price
from the start. The money is thus sent, retried and reported as any other refund is.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio
from msgspec.structs import replace

from tallynode.journal import admissions
from tallynode.journal import prepaid as accounts
from tallynode.journal.admissions import Admission, ExecutorSpec, Origin, Payment, Terms
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.prepaid import Account
from tallynode.journal.values import SECOND, Money, Owner
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.transfers import paid_by_voucher
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.identity import Identity
from tallynode.wire.payments import prepaid
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

# A requester takes an idle balance back much sooner than this, unless the requester is gone.
ABANDONED_AFTER_NS = 30 * 86_400 * SECOND
CHECK_EVERY_SECS = 60
BATCH = 50

_RUNS_NOTHING = ExecutorSpec(
    executor="command",
    argv=(),
    directory=".",
    preflight=None,
    timeout_secs=0,
    max_output_bytes=0,
    max_reservations_per_peer=0,
    refund_on_failure=True,
    interrupted_as_failed=False,
)


def reserve(peer: int, brief: Brief, amount: Money, admission_id: str, now: int) -> Admission:
    terms = Terms(offer=prepaid.WITHDRAWAL_OFFER, price=amount, executor_spec=_RUNS_NOTHING)
    origin = Origin(Trust.PROVED, "prepaid")
    return lifecycle.reserve(Owner.peer(peer), None, brief, terms, admission_id, now, origin)


def start(transaction: Transaction, admission: Admission, account: Account, paid: Payment) -> None:
    """Record a withdrawal. The payload of the last top-up names the wallet to send the money to."""
    top_up = account.details.top_up
    funded = admissions.by_quote(transaction.db, top_up.quote_id) if top_up else None
    payload = funded.payment.payload if funded and funded.payment else b""
    payment = replace(paid, prepaid="withdrawal", payload=payload)
    transaction.add(admission, on.Withdraw(payment))


async def return_abandoned(
    identity: Identity, store: AdmissionStore, random: Callable[[int], bytes]
) -> NoReturn:
    """Send back each balance that its requester has neither used nor withdrawn for a long time."""

    def abandoned(db: Db) -> list[Account]:
        return accounts.unused_since(db, store.now() - ABANDONED_AFTER_NS, BATCH)

    def return_batch(transaction: Transaction) -> None:
        for account in abandoned(transaction.db):
            key, quote_id, now = account.key, random(32).hex(), transaction.now
            brief = prepaid.withdrawal_brief(prepaid.return_task_id(quote_id))
            amount = key.money(account.balance)
            admission = reserve(key.peer, brief, amount, random(16).hex(), now)
            payment = paid_by_voucher(
                identity,
                admission,
                payer=account.details.entity or b"",
                price=amount,
                voucher_id=quote_id,
                voucher=b"",
                now=now,
            )
            start(transaction, admission, account, payment)
            transaction.call_after_commit(
                partial(log.info, "returning the unused balance of node %d: %s", key.peer, amount)
            )

    while True:
        with suppress(JournalUnavailable):
            while store.read(abandoned):
                await store.change(return_batch)
        await trio.sleep(CHECK_EVERY_SECS)
