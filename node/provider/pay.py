"""The RPC service `net.payments.pay.v1`, which takes one payment for one reservation.

A payment takes three steps. This module checks the payment and commits it as `settling`. That
commit starts a transfer (`transfers.py`), in which a settler collects the money. The transfer then
commits the outcome, and this module answers the requester with that outcome.

Two shortcuts save commits. A payment that needs no transfer, as in mock money, is settled in the
first commit. And if the header `tally-start` says that the task's submit follows, the commit that
settles the payment also claims the task. That is an *early claim*, and the submit is then accepted
as a repeat, without a commit of its own.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import trio

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Payment, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Money
from tallynode.node.access.guard import Access
from tallynode.node.access.rules import REVOKED, WEAKER, payer_refusal
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider import events as on
from tallynode.node.provider.lifecycle import SETTLING_GRACE_NS
from tallynode.node.provider.quotes import QuoteService
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.transfers import EarlyClaim, Transfers, success_event
from tallynode.node.settlement.settler import Declined, Settler, Settlers
from tallynode.wire import json_codec
from tallynode.wire.a2a import extensions
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import exact, pay
from tallynode.wire.payments.pay import InProgress, PayCall, PaymentRejected, Served, Verdict
from tallynode.wire.payments.quote import Quote
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Payload, read_requirements
from tallynode.wire.rpc.frames import OK, UNAUTHORIZED, Response
from tallynode.wire.trust import Trust

# How long a call waits for its payment to settle. Net's requester stops waiting after 30 s.
SETTLE_WAIT_SECS = 15
_REVOKED = PaymentRejected(REVOKED)
# These rejections do not hold if the payment's money turns out to have arrived already.
_TOO_LATE = (PaymentRejected(pay.QUOTE_EXPIRED), PaymentRejected(exact.EXPIRED), _REVOKED)


class _SessionTooWeak(Exception):
    """The session is less trusted than the reservation's. The requester may try another."""


def _recorded_verdict(recorded: Payment, offered: Payment) -> Verdict:
    """Answer a payment for a quote that already has one on record."""
    # A payment that is still being settled may yet be declined, and so make way for this one.
    if recorded.has_settled and recorded.replay_key != offered.replay_key:
        return PaymentRejected(pay.OTHER_PAYMENT)
    if recorded.billing_event is None:
        return InProgress()
    return Served(recorded.billing_event, recorded.transaction)


def _is_offered(admission: Admission, quote: Quote) -> bool:
    """Whether the quote is for a price that the reservation offers.

    This node's signature does not prove that. The identity may have been imported from Net, which
    signs a quote for any price that it is sent.
    """
    if admission.terms is None or admission.terms.offer.pricing_terms is None:
        return False
    terms = read_terms(admission.terms.offer.pricing_terms)
    return quote.capability == terms.capability and quote.requirements in terms.accepts


class PayService:
    """Answers `net.payments.pay.v1`. A repeated call gets the first call's receipt again."""

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        quotes: QuoteService,
        transfers: Transfers,
        settlers: Settlers,
        early_claim: EarlyClaim,
        access: Access,
        counters: Counter[str],
    ) -> None:
        self._identity = identity
        self._early_claim = early_claim
        self._provider = identity.entity_id.hex()
        self._store = store
        self._quotes = quotes
        self._transfers = transfers
        self._settlers = settlers
        self._access = access
        self._counters = counters

    async def handle(self, request: Request) -> Response:
        status = STATUS_BAD_REQUEST
        try:
            call = json_codec.decode(request.body, PayCall)
            status = STATUS_REFUSED
            quote = self._quotes.read(call.quote_b64)
            payload = json_codec.decode(call.payload_b64, Payload)
            settler = self._settlers.for_network(payload.accepted.network)
            offered = self._read_payment(settler, quote, payload, call.payload_b64)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(status, shorten(str(error)).encode())
        try:
            if isinstance(offered, PaymentRejected):
                verdict: Verdict = offered
            else:
                verdict = await self._take(settler, quote, offered, request)
        except JournalUnavailable:
            verdict = InProgress()
        except _SessionTooWeak:
            return Response(UNAUTHORIZED, WEAKER.encode())
        if isinstance(verdict, PaymentRejected):
            self._counters["refused_payment"] += 1
        return Response(OK, json_codec.encode(verdict))

    def _read_payment(
        self, settler: Settler, quote: Quote, payload: Payload, payload_bytes: bytes
    ) -> Payment | PaymentRejected:
        if quote.provider != self._provider:
            return PaymentRejected("quote invalid: it was issued by another provider")
        required = read_requirements(quote.requirements)
        if payload.accepted != required:
            return PaymentRejected(pay.OTHER_REQUIREMENTS)
        try:
            replay_key = settler.replay_key(payload)
        except Malformed as error:
            return PaymentRejected(shorten(f"quote invalid: {error}"))
        now = self._store.now()
        return Payment(
            state="settling",
            quote_id=quote.quote_id,
            payer=bytes.fromhex(quote.caller),
            capability=quote.capability,
            price=Money(required.network, required.asset, required.amount),
            paid_at=now,
            requirements=quote.requirements,
            payload=payload_bytes,
            replay_key=replay_key,
            overdue_at=now + SETTLING_GRACE_NS,
        )

    async def _take(
        self, settler: Settler, quote: Quote, offered: Payment, request: Request
    ) -> Verdict:
        """Record the payment, and wait a while for its outcome."""
        record = partial(self._record, settler, quote, offered, request)
        verdict = await self._store.change(record)
        # A payment that is presented too late still counts if its money arrived in time.
        if verdict in _TOO_LATE and self._is_unpaid(quote) and await settler.has_arrived(offered):
            verdict = await self._store.change(partial(record, has_arrived=True))
        if isinstance(verdict, Served):
            self._quotes.forget_requests(quote.input_hash or "")
        if not isinstance(verdict, InProgress):
            return verdict
        recorded = None
        with trio.move_on_after(SETTLE_WAIT_SECS):
            recorded = await self._transfers.wait(
                offered, partial(self._claim_if_asked, request, offered)
            )
        if isinstance(recorded, Declined):
            return PaymentRejected(shorten(str(recorded)))
        if recorded is None:
            admission = self._store.read(lambda db: admissions.by_quote(db, quote.quote_id))
            if admission is None or (recorded := admission.payment) is None:
                return InProgress()
        self._quotes.forget_requests(quote.input_hash or "")
        return _recorded_verdict(recorded, offered)

    def _is_unpaid(self, quote: Quote) -> bool:
        admission = self._store.read(lambda db: admissions.by_purchase(db, quote.input_hash or ""))
        return admission is not None and admission.phase is Phase.RESERVED

    def _record(
        self,
        settler: Settler,
        quote: Quote,
        offered: Payment,
        request: Request,
        transaction: Transaction,
        *,
        has_arrived: bool = False,
    ) -> Verdict:
        """Check the payment against the journal, and record it if it is new and valid.

        `InProgress` means that the outcome is not known yet, usually because a transfer must run.
        """
        paid = admissions.by_quote(transaction.db, quote.quote_id)
        admission = paid or admissions.by_purchase(transaction.db, quote.input_hash or "")
        if admission is not None and payer_refusal(request.trust, quote.caller, admission):
            raise _SessionTooWeak
        # This comes before any look at the clock, because a lost reply may be asked for much later.
        if paid and paid.payment:
            return _recorded_verdict(paid.payment, offered)
        # A rejection says that no money moved. That is not known after a restore, nor while another
        # payment for the reservation is being settled.
        if admission is not None and (admission.restored or admission.phase is Phase.SETTLING):
            return InProgress()
        if transaction.now >= quote.expires_at_ns and not has_arrived:
            return PaymentRejected(pay.QUOTE_EXPIRED)
        if admissions.is_consumed(transaction.db, offered.replay_key or ""):
            return PaymentRejected(pay.PAYLOAD_CONSUMED)
        if admission is None or admission.phase is not Phase.RESERVED:
            return PaymentRejected("the reservation was released, or is already paid for")
        if self._access.is_revoked(admission) and not has_arrived:
            return _REVOKED
        if not _is_offered(admission, quote):
            return PaymentRejected("quote invalid: it is not for the price that was offered")
        if settler is not self._settlers.configured:
            return PaymentRejected(f"this node no longer takes payments on {offered.price.network}")
        if isinstance(accepted := settler.accept(offered, has_arrived=has_arrived), str):
            return PaymentRejected(accepted)
        # This quote's transfer can still be under way if it was declined earlier in the same batch
        # of writes. The repeated payment is then not recorded, and its call gets that refusal too.
        if self._store.stopping or self._transfers.is_settling(quote.quote_id):
            return InProgress()
        if (transaction_id := settler.settle_at_once(accepted)) is None:
            transaction.apply(admission, on.Pay(accepted))
            return InProgress()
        settled = success_event(self._identity, accepted, transaction_id, transaction.now)
        claim = self._claim_if_asked(request, offered, transaction, admission, quote.quote_id)
        admission = transaction.apply(admission, on.Pay(accepted), settled, *claim)
        return _recorded_verdict(admission.payment or accepted, offered)

    def _claim_if_asked(
        self,
        request: Request,
        offered: Payment,
        transaction: Transaction,
        admission: Admission,
        quote_id: str,
    ) -> Sequence[on.Claim]:
        """Return the task's claim, if the call asks for one and could also submit the task.

        A submit carries the payer's signature, and a pay call does not. So the session must have
        proved the payer's key instead.
        """
        is_asked = extensions.header_text(request.headers, extensions.START_HEADER) is not None
        if not (is_asked and request.trust is Trust.SEALED and request.entity == offered.payer):
            return ()
        if not self._access.may_submit(request, admission):
            return ()
        return self._early_claim(transaction, admission, quote_id)
