"""Collecting and refunding the payments of admissions, and recording how each transfer ended."""

import logging
from collections.abc import Callable, Sequence
from typing import Unpack

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Payment, PaymentChanges, PaymentState
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Money
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle
from tallynode.node.provider.events import Effect
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.settlement.retry import TransferRunner
from tallynode.node.settlement.settler import (
    AlreadyDecided,
    Declined,
    NeedsOperator,
    Settler,
    Settlers,
    Stuck,
    Undecided,
    Unsendable,
)
from tallynode.node.support.aio import retry_on
from tallynode.wire.a2a.documents import capability
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.billing import read_billing, write_billing
from tallynode.wire.payments.facilitator import AMOUNT_TOO_LOW
from tallynode.wire.payments.refund import RefundNote, write_note

log = logging.getLogger(__name__)

MAX_ATTEMPTS_AT_ONCE = 32

# Receives an admission whose payment is being recorded as settled, and that payment's quote id.
# Returns the claim to commit with the payment, or no event if the submit must claim the task.
EarlyClaim = Callable[[Transaction, Admission, str], Sequence[on.Claim]]


def _receipt(identity: Identity, payment: Payment, transaction_id: str, now: int) -> str:
    return write_billing(
        identity,
        payer=payment.payer.hex(),
        capability=payment.capability,
        quote_id=payment.quote_id,
        network=payment.price.network,
        asset=payment.price.asset,
        amount=payment.price.units,
        transaction=transaction_id,
        now_ns=now,
    )


def paid_by_voucher(
    identity: Identity,
    admission: Admission,
    *,
    payer: bytes,
    price: Money,
    voucher_id: str,
    voucher: bytes,
    now: int,
) -> Payment:
    """Return the payment, with its signed receipt, by which a prepaid balance pays for a task."""
    payment = Payment(
        state="settled",
        quote_id=voucher_id,
        payer=payer,
        capability=capability(identity.node_id, admission.service),
        price=price,
        paid_at=now,
        transaction=prepaid.TRANSACTION,
        prepaid="task",
        voucher=voucher,
    )
    return payment.changed(billing_event=_receipt(identity, payment, prepaid.TRANSACTION, now))


def success_event(
    identity: Identity, payment: Payment, transaction_id: str, now: int
) -> on.Settled | on.Refunded:
    """Sign the receipt or the refund note for a transfer that has succeeded."""
    price = payment.price
    if payment.state == "settling":
        return on.Settled(transaction_id, _receipt(identity, payment, transaction_id, now))
    try:
        billing_event_id = read_billing(payment.billing_event or "").billing_event_id
    except Malformed:  # A payment that was imported from Net may have no receipt.
        billing_event_id = None
    note = RefundNote(
        object="tally.remainder.note@1" if payment.refund_amount else "tally.refund.note@1",
        payee=identity.entity_id.hex(),
        payer=payment.payer.hex(),
        quote_id=payment.quote_id,
        billing_event_id=billing_event_id,
        network=price.network,
        asset=price.asset,
        amount=payment.refund.amount,
        transaction=transaction_id,
        refunded_at_ns=now,
    )
    return on.Refunded(write_note(note, identity))


def _name(quote_id: str, state: PaymentState) -> str:
    return f"the {'payment' if state == 'settling' else 'refund'} for quote {quote_id}"


class PaymentTransfer:
    """The collection or the refund of one admission's payment.

    The retry loop uses this object as an `OwedTransfer`, and the settler as a `PaymentProgress`.
    """

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        settler: Settler,
        key: Key,
        payment: Payment,
    ) -> None:
        self.name = _name(payment.quote_id, payment.state)
        self.payment = payment
        # The payment as this transfer committed it, or the refusal that this transfer committed.
        self.outcome: Payment | Declined | None = None
        self._identity = identity
        self._store = store
        self._settler = settler
        self._key = key
        self._is_retry = False
        # This is set only while a pay call waits for this transfer.
        self.early_claim: EarlyClaim | None = None

    async def attempt(self) -> str:
        if self._is_retry:  # The operator may have decided or approved the transfer meanwhile.
            _, self.payment = self._require_undecided(self._store.get(self._key))
        self._is_retry = True
        if self.payment.state == "settling":
            return await self._settler.collect(self)
        if self.payment.prepaid == "task":  # The balance has the refund already.
            return prepaid.TRANSACTION
        try:
            return await self._settler.refund(self) if self.payment.refund.units else ""
        except Unsendable as refusal:
            if not (self.payment.refund_amount and refusal.reason.endswith(AMOUNT_TOO_LOW)):
                raise NeedsOperator(str(refusal)) from None
            # Every such task would otherwise wait for the operator, over less than a fee is worth.
            note = f"the remainder of {self.payment.refund} is too small to send, and is kept"
            await self.save(note, refund_amount="0")
            return ""
        except Declined as refusal:  # A refund that was declined is still owed.
            raise Undecided(str(refusal)) from None

    async def record_outcome(self, outcome: str | Declined) -> None:
        event: on.Event
        if isinstance(outcome, Declined):
            event = on.PaymentDeclined(str(outcome))
        else:
            event = success_event(self._identity, self.payment, outcome, self._store.now())

        def record(transaction: Transaction) -> Admission:
            admission, _ = self._require_undecided(transaction.find(self._key))
            # The payer may be told of a refusal even if this commit then fails, because no money
            # moved. The payer gets a receipt only after the commit has succeeded.
            self.outcome = outcome if isinstance(outcome, Declined) else None
            if isinstance(event, on.Settled) and self.early_claim is not None:
                claim = self.early_claim(transaction, admission, self.payment.quote_id)
                return transaction.apply(admission, event, *claim)
            return transaction.apply(admission, event)

        recorded = await self._store.change(record)
        self.outcome = self.outcome or recorded.payment

    async def record_doubt(self, error: Undecided) -> None:
        if self.payment.doubt != (doubt := str(error)):
            overdue_at = self.payment.overdue_at
            if isinstance(error, Stuck):
                overdue_at = min(overdue_at, self._store.now())
            await self.save(doubt, doubt=doubt, overdue_at=overdue_at)

    def max_pause_secs(self) -> float:
        return self._settler.max_pause_secs(self.payment)

    async def save(
        self,
        note: str,
        only_if: Callable[[Db], bool] | None = None,
        **changes: Unpack[PaymentChanges],
    ) -> bool:
        def write(transaction: Transaction) -> tuple[Payment, bool]:
            admission, old = self._require_undecided(transaction.find(self._key))
            if (new := old.changed(**changes)) == old:
                return old, True
            if only_if is not None and not only_if(transaction.db):
                return old, False
            transaction.apply(admission, on.Progressed(note, new))
            return new, True

        self.payment, is_saved = await self._store.change(write)
        return is_saved

    def _require_undecided(self, admission: Admission | None) -> tuple[Admission, Payment]:
        """Return the admission and its payment, if that payment still waits for this transfer."""
        if admission is None or (stored := admission.payment) is None:
            raise AlreadyDecided
        if (stored.quote_id, stored.state) != (self.payment.quote_id, self.payment.state):
            raise AlreadyDecided
        return admission, stored


class Transfers:
    """The payments and refunds that this process is carrying out."""

    def __init__(
        self, nursery: trio.Nursery, identity: Identity, store: AdmissionStore, settlers: Settlers
    ) -> None:
        self._identity = identity
        self._store = store
        self._settlers = settlers
        self._runner: TransferRunner[PaymentTransfer] = TransferRunner(
            nursery, MAX_ATTEMPTS_AT_ONCE
        )

    async def wait_for_new_refunds(self) -> None:
        """Wait for the refunds that are under way, except those that have met an obstacle."""
        for transfer in self._runner.under_way():
            if transfer.payment.state == "refund_owed" and transfer.payment.doubt is None:
                await self._runner.wait(transfer.name)

    def start(self, admission: Admission) -> None:
        """Collect or refund the admission's payment, unless that is already under way."""
        if (payment := admission.payment) is not None:
            settler = self._settlers.for_network(payment.price.network)
            self._runner.start(
                PaymentTransfer(self._identity, self._store, settler, admission.key, payment)
            )

    def wake(self, payment: Payment) -> None:
        """Retry the transfer of one payment without waiting for the pause."""
        self._runner.wake(_name(payment.quote_id, payment.state))

    async def retry_all(self) -> None:
        """Retry every transfer after a reload, including those that waited for the operator."""
        self._runner.wake()
        if self._runner.has_set_aside:
            self._runner.has_set_aside = False
            await retry_on(JournalUnavailable, self._start_owed_refunds)

    async def _start_owed_refunds(self) -> None:
        for admission in self._store.read(admissions.in_progress):
            if lifecycle.pending_effect(admission) is Effect.REFUND:
                self.start(admission)

    def is_settling(self, quote_id: str) -> bool:
        return self._runner.get(_name(quote_id, "settling")) is not None

    async def wait(
        self, payment: Payment, early_claim: EarlyClaim | None = None
    ) -> Payment | Declined | None:
        """Wait for the transfer of this payment to end, and return what the transfer committed.

        Return None if no transfer is under way, or if the outcome was recorded by other means.
        The refusal of another payload for the same quote also gives None.
        """
        if (transfer := self._runner.get(name := _name(payment.quote_id, payment.state))) is None:
            return None
        transfer.early_claim = early_claim
        try:
            await self._runner.wait(name)
        finally:
            transfer.early_claim = None
        if isinstance(transfer.outcome, Declined) and transfer.payment.payload != payment.payload:
            return None
        return transfer.outcome
