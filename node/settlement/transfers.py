"""Moving money that the journal says is to move, until there is a verdict."""

import logging
from contextlib import suppress

import trio
from attrs import Factory, define

from tallynode.journal.admissions import Admission, Key, Payment
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.provider import events as on
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.settlement.settler import Confirming, Declined, Settler, Stuck, Undecided
from tallynode.node.settlement.x402.authorization import LOOK_EVERY_SECS
from tallynode.node.settlement.x402.progress import Case, same_transfer
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.node.support.aio import backoff
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import mock
from tallynode.wire.payments.billing import read_billing, write_billing
from tallynode.wire.payments.refund import RefundNote, write_note

log = logging.getLogger(__name__)

SETTLER_TIMEOUT_SECS = 60
LONGEST_PAUSE_SECS = 60
# A real attempt is several calls, each with its own deadline, and a search of the chain.
REAL_TIMEOUT_SECS = 600
MAX_REAL_AT_ONCE = 32


@define
class _Transfer:
    done: trio.Event = Factory(trio.Event)
    declined: str | None = None
    pause: trio.CancelScope | None = None


class Transfers:
    def __init__(
        self,
        nursery: trio.Nursery,
        identity: Identity,
        book: AdmissionStore,
        settler: Settler,
        cashier: X402Settler,
    ) -> None:
        self._nursery = nursery
        self._identity = identity
        self._book = book
        self._settler = settler
        self._cashier = cashier
        self._real_slots = trio.Semaphore(MAX_REAL_AT_ONCE)
        self._under_way: dict[tuple[str, str], _Transfer] = {}

    def start(self, admission: Admission) -> None:
        """Settle or refund its payment, unless that is already under way."""
        payment = admission.payment
        if payment and (payment.quote_id, payment.state) not in self._under_way:
            self._under_way[payment.quote_id, payment.state] = transfer = _Transfer()
            self._nursery.start_soon(self._carry_out, admission.key, payment, transfer)

    def wake(self, quote_id: str | None = None) -> None:
        """Cut short the pause of one transfer, or of all: what held it up may have changed."""
        for (name, _), transfer in self._under_way.items():
            if quote_id in (None, name) and transfer.pause is not None:
                transfer.pause.cancel()

    def is_settling(self, quote_id: str) -> bool:
        return (quote_id, "settling") in self._under_way

    async def finished(self, quote_id: str, state: str = "settling") -> str | None:
        """Wait for a transfer that is under way. Returns the reason if it was declined."""
        if (transfer := self._under_way.get((quote_id, state))) is None:
            return None
        await transfer.done.wait()
        return transfer.declined

    def verdict(self, payment: Payment, transaction: str) -> on.Settled | on.Refunded:
        """That `transaction` has carried out what this payment was waiting for."""
        price, now = payment.price, self._book.now()
        if payment.state == "settling":
            billing = write_billing(
                self._identity,
                payer=payment.payer.hex(),
                capability=payment.capability,
                quote_id=payment.quote_id,
                network=price.network,
                asset=price.asset,
                amount=price.units,
                transaction=transaction,
                now_ns=now,
            )
            return on.Settled(transaction, billing)
        note = RefundNote(
            object="tally.refund.note@1",
            payee=self._identity.entity_id.hex(),
            payer=payment.payer.hex(),
            quote_id=payment.quote_id,
            billing_event_id=_billing_event_id(payment),
            network=price.network,
            asset=price.asset,
            amount=price.amount,
            transaction=transaction,
            refunded_at_ns=now,
        )
        return on.Refunded(write_note(note, self._identity))

    async def _carry_out(self, key: Key, payment: Payment, transfer: _Transfer) -> None:
        if (event := await self._until_decided(key, payment, transfer)) is not None:

            def record(draft: Transaction) -> None:
                if (it := draft.find(key)) and same_transfer(it, payment):
                    draft.apply(it, event)
                    transfer.declined = event.reason if isinstance(event, on.Declined) else None

            await self._book.commit_with_retry(record)
        del self._under_way[payment.quote_id, payment.state]
        transfer.done.set()

    async def _until_decided(
        self, key: Key, payment: Payment, transfer: _Transfer
    ) -> on.Event | None:
        """None if the operator's verdict came first."""
        pauses, told = backoff(1, LONGEST_PAUSE_SECS), ""
        while True:
            transfer.pause = trio.CancelScope()
            try:
                if payment.price.network == mock.NETWORK:
                    return self.verdict(payment, await self._ask_settler(payment))
                if (current := same_transfer(self._book.get(key), payment)) is None:
                    return None
                return self.verdict(payment, await self._ask_cashier(key, current))
            except Confirming:
                pause = LOOK_EVERY_SECS
            except (Declined, Undecided, JournalUnavailable, trio.TooSlowError) as error:
                if isinstance(error, Declined) and payment.state == "settling":
                    return on.Declined(str(error))
                pause = max(next(pauses), error.wait_secs if isinstance(error, Undecided) else 0)
                pause = min(pause, self._cashier.longest_pause(payment))
                if told != (told := str(error) or repr(error)):  # A declined refund stays owed.
                    log.warning("quote %s is still %s: %s", payment.quote_id, payment.state, told)
            with transfer.pause:
                await trio.sleep(pause)

    async def _ask_settler(self, payment: Payment) -> str:
        with trio.fail_after(SETTLER_TIMEOUT_SECS):
            if payment.state == "settling":
                return await self._settler.settle(payment)
            return await self._settler.refund(payment)

    async def _ask_cashier(self, key: Key, payment: Payment) -> str:
        case = Case(self._book, key, payment)
        ask = self._cashier.collect if payment.state == "settling" else self._cashier.refund
        try:
            async with self._real_slots:
                with trio.fail_after(REAL_TIMEOUT_SECS):
                    return await ask(case)
        except Undecided as error:
            if case.payment.doubt != (doubt := str(error)):
                until = case.payment.overdue_at
                if isinstance(error, Stuck):
                    until = min(until, self._book.now())
                with suppress(Undecided):
                    await case.keep(doubt, doubt=doubt, overdue_at=until)
            raise


def _billing_event_id(payment: Payment) -> str | None:
    try:
        return read_billing(payment.billing_event or "").billing_event_id
    except Malformed:  # An imported payment may have none.
        return None
