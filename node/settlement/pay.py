"""`net.payments.pay.v1`: one payment for one reservation.

Three steps: commit `settling`, ask the settler, commit its verdict. This is the first.
"""

from collections import Counter
from functools import partial

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Payment, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Money
from tallynode.node.access.rules import WEAKER, may_pay
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider import events as on
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.settlement.quotes import Quotes
from tallynode.node.settlement.transfers import Transfers
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.wire import json_codec
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import exact, mock, pay
from tallynode.wire.payments.pay import InProgress, PayCall, PaymentRejected, Served, Verdict
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Payload, read_requirements
from tallynode.wire.rpc.frames import OK, UNAUTHORIZED, Response
from tallynode.wire.trust import Trust

SETTLE_WAIT_SECS = 15  # Well inside the 30 s after which Net's requester stops waiting.
_TOO_LATE = (PaymentRejected(pay.QUOTE_EXPIRED), PaymentRejected(exact.EXPIRED))


class _TooWeak(Exception):
    """Not a verdict: the buyer is to try again on a better session."""


def _verdict_on_record(payment: Payment, offered: Payment) -> Verdict:
    """Comes before any look at the clock: a lost reply may be asked for long after."""
    if payment.replay_key != offered.replay_key:
        return PaymentRejected(pay.OTHER_PAYMENT)
    if payment.billing_event is None:
        return InProgress()
    return Served(payment.billing_event, payment.transaction)


def _is_offered(it: Admission, quote: Quote) -> bool:
    """Net, under this same identity, may have signed a quote for any price that it was sent."""
    if it.terms is None or it.terms.offer.pricing_terms is None:
        return False
    terms = read_terms(it.terms.offer.pricing_terms)
    return quote.capability == terms.capability and quote.requirements in terms.accepts


class PayService:
    def __init__(
        self,
        identity: Identity,
        book: AdmissionStore,
        quotes: Quotes,
        transfers: Transfers,
        cashier: X402Settler,
        counters: Counter[str],
    ) -> None:
        self._provider = identity.entity_id.hex()
        self._book = book
        self._quotes = quotes
        self._transfers = transfers
        self._cashier = cashier
        self._counters = counters

    async def handle(self, request: Request) -> Response:
        status = STATUS_BAD_REQUEST
        try:
            call = json_codec.decode(request.body, PayCall)
            status = STATUS_REFUSED
            quote = read_quote(call.quote_b64)
            offered = self._payment(quote, call.payload_b64)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(status, shorten(str(error)).encode())
        try:
            if isinstance(offered, PaymentRejected):
                verdict: Verdict = offered
            else:
                verdict = await self._take(quote, offered, request.trust)
        except JournalUnavailable:
            verdict = InProgress()
        except _TooWeak:
            return Response(UNAUTHORIZED, WEAKER.encode())
        if isinstance(verdict, PaymentRejected):
            self._counters["refused_payment"] += 1
        return Response(OK, json_codec.encode(verdict))

    def _payment(self, quote: Quote, payload_bytes: bytes) -> Payment | PaymentRejected:
        payload = json_codec.decode(payload_bytes, Payload)
        if quote.provider != self._provider:
            return PaymentRejected("quote invalid: it was issued by another provider")
        required = read_requirements(quote.requirements)
        if payload.accepted != required:
            return PaymentRejected(pay.OTHER_REQUIREMENTS)
        scheme = mock if required.network == mock.NETWORK else exact
        try:
            replay_key = scheme.replay_key(payload)
        except Malformed as error:
            return PaymentRejected(shorten(f"quote invalid: {error}"))
        return Payment(
            state="settling",
            quote_id=quote.quote_id,
            payer=bytes.fromhex(quote.caller),
            capability=quote.capability,
            price=Money(required.network, required.asset, required.amount),
            paid_at=self._book.now(),
            requirements=quote.requirements,
            payload=payload_bytes,
            replay_key=replay_key,
        )

    async def _take(self, quote: Quote, offered: Payment, trust: Trust) -> Verdict:
        claim = partial(self._claim, quote, offered, trust)
        verdict = await self._book.change(claim)
        if verdict in _TOO_LATE and await self._was_paid_in_time(quote, offered):
            verdict = await self._book.change(partial(claim, arrived=True))
        if not isinstance(verdict, InProgress):
            return verdict
        with trio.move_on_after(SETTLE_WAIT_SECS):
            if (declined := await self._transfers.finished(quote.quote_id)) is not None:
                step = "facilitator settle failed: " * (offered.price.network == mock.NETWORK)
                return PaymentRejected(shorten(step + declined))
        it = self._book.read(lambda db: admissions.by_quote(db, quote.quote_id))
        if it is None or it.payment is None:
            return InProgress()
        self._quotes.forget(quote.input_hash or "")
        return _verdict_on_record(it.payment, offered)

    async def _was_paid_in_time(self, quote: Quote, offered: Payment) -> bool:
        it = self._book.read(lambda db: admissions.by_purchase(db, quote.input_hash or ""))
        is_open = it is not None and it.phase is Phase.RESERVED
        return is_open and await self._cashier.has_arrived(offered)

    def _claim(
        self,
        quote: Quote,
        offered: Payment,
        trust: Trust,
        draft: Transaction,
        *,
        arrived: bool = False,
    ) -> Verdict:
        paid = admissions.by_quote(draft.db, quote.quote_id)
        it = paid or admissions.by_purchase(draft.db, quote.input_hash or "")
        if it is not None and not may_pay(trust, it):
            raise _TooWeak
        if paid and paid.payment:
            return _verdict_on_record(paid.payment, offered)
        # After a restore we cannot know that this quote was not paid, so we do not say so.
        if it is not None and (it.restored or it.phase is Phase.SETTLING):
            return InProgress()
        if draft.now >= quote.expires_at_ns and not arrived:
            return PaymentRejected(pay.QUOTE_EXPIRED)
        if admissions.is_consumed(draft.db, offered.replay_key or ""):
            return PaymentRejected(pay.PAYLOAD_CONSUMED)
        if it is None or it.phase is not Phase.RESERVED:
            return PaymentRejected("the reservation was released, or is already paid for")
        if not _is_offered(it, quote):
            return PaymentRejected("quote invalid: it is not for the price that was offered")
        if isinstance(received := self._cashier.receive(offered, arrived=arrived), str):
            return PaymentRejected(received)
        # A repeat that shares a batch with its own decline shares that verdict too.
        if not self._book.stopping and not self._transfers.is_settling(quote.quote_id):
            draft.apply(it, on.Pay(received))
        return InProgress()
