"""Reads the payments that Net received from its payment engine store and its billing logs."""

from collections.abc import Iterable, Iterator

from attrs import evolve, frozen
from msgspec.structs import replace

from tallynode.journal.admissions import Payment, Terms
from tallynode.journal.values import NEVER, Money
from tallynode.node.net_import.formats import QuoteRecord, Tombstone
from tallynode.node.net_import.stores import Location, NetStore
from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import SUBMIT
from tallynode.wire.identity import node_id_of
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import read_requirements

_CHECK_BEFORE_REFUND = "check that the money arrived before you refund it"


@frozen(kw_only=True)
class NetPayment:
    """Everything that Net's stores say about the payment of one quote."""

    location: Location
    quote_id: str
    payer: bytes
    capability: str
    provider: str  # The id of the node that received the payment.
    payment: Payment | None  # None if only a tombstone is left, which has no amount.
    purchase: str | None = None  # The hash of the reservation for which the quote was made.
    spent: bool = True  # True by default, since Net removes only records that it has redeemed.
    spent_on: str | None = None  # The hash of the reservation for which the payment was redeemed.
    doubt: str | None = None  # Why the money may not have arrived, or not in this amount.

    @property
    def service(self) -> str | None:
        """The service that was paid for, or None if the payment was for a tool call."""
        return self.capability.partition(f"/{SUBMIT}/")[2] or None


def _provider(signer: str | None, capability: str) -> str:
    return str(node_id_of(bytes.fromhex(signer))) if signer else capability.partition("/")[0]


def _from_billing_event(location: Location, text: str) -> NetPayment:
    with location.naming_errors():
        bill = read_billing(text)
    payment = Payment(
        state="settled",
        quote_id=bill.quote_id,
        payer=bytes.fromhex(bill.payer),
        capability=bill.capability,
        price=Money(bill.network, bill.asset, bill.amount),
        paid_at=min(bill.occurred_at_ns, NEVER),
        transaction=bill.transaction,
        billing_event=text,
    )
    return NetPayment(
        location=location,
        quote_id=bill.quote_id,
        payer=payment.payer,
        capability=bill.capability,
        provider=_provider(bill.payee, bill.capability),
        payment=payment,
    )


def _doubt(record: QuoteRecord) -> str | None:
    if record.frozen is not None:
        return f"Net froze its payment ({record.frozen[:200]}); {_CHECK_BEFORE_REFUND}"
    if record.billing is not None:
        return None
    if record.chain:
        return f"its payment was overpaid or not yet confirmed; {_CHECK_BEFORE_REFUND}"
    return f"its payment was in flight when Net stopped; {_CHECK_BEFORE_REFUND}"


def _from_quote_record(quote_id: str, location: Location, record: QuoteRecord) -> NetPayment:
    with location.naming_errors():
        required = read_requirements(record.requirements_b64)
    # The state is never `settling`, even if Net had no verdict. The daemon would try to settle such
    # a payment automatically, whereas a doubtful payment must wait for the operator.
    payment = Payment(
        state="settled",
        quote_id=quote_id,
        payer=bytes.fromhex(record.caller_hex),
        capability=record.capability,
        price=Money(required.network, required.asset, required.amount),
        paid_at=record.in_flight_since_ns or 0,
    )
    provider = _provider(record.chain[0].signer if record.chain else None, record.capability)
    if record.billing is not None:
        billed = _from_billing_event(location, json_codec.canonical(record.billing).decode())
        if (billed.quote_id, billed.payer) != (quote_id, payment.payer):
            raise location.refusal("its billing event is for another payment")
        provider = billed.provider
        if record.frozen is None and billed.payment is not None:
            payment = billed.payment
    return NetPayment(
        location=location,
        quote_id=quote_id,
        payer=payment.payer,
        capability=record.capability,
        provider=provider,
        payment=replace(
            payment,
            requirements=record.requirements_b64,
            payload=record.payload_b64,
            replay_key=record.payload_hash,
        ),
        purchase=record.input_hash,
        spent=record.redeemed,
        spent_on=record.redeemed_for,
        doubt=_doubt(record),
    )


def _from_billing_logs(logs: Iterable[NetStore]) -> Iterator[NetPayment]:
    for log in logs:
        for line, text in log.tables.items():
            with (location := Location(log.path, line)).naming_errors():
                event = json_codec.canonical(json_codec.parse(text.encode())).decode()
            yield _from_billing_event(location, event)


def read_receipts(engine: NetStore | None, logs: Iterable[NetStore]) -> list[NetPayment]:
    """Return one receipt for each quote, made from the most complete record of that quote."""
    found: dict[str, NetPayment] = {}
    for receipt in _from_billing_logs(logs):
        found.setdefault(receipt.quote_id, receipt)
    if engine is not None:
        for quote_id, location, tombstone in engine.entries("redemptions", Tombstone):
            known = found.get(quote_id) or NetPayment(
                location=location,
                quote_id=quote_id,
                payer=bytes.fromhex(tombstone.caller_hex),
                capability=tombstone.capability,
                provider=_provider(None, tombstone.capability),
                payment=None,
            )
            found[quote_id] = evolve(
                known, purchase=tombstone.input_hash, spent_on=tombstone.redeemed_for
            )
        for quote_id, location, record in engine.entries("quotes", QuoteRecord):
            found[quote_id] = _from_quote_record(quote_id, location, record)
    return list(found.values())


def why_not_paid(receipt: NetPayment, terms: Terms, purchase: str) -> str | None:
    """Return why this payment does not buy work on these terms, or None if it does.

    The check is needed because Net quotes whatever terms a requester asks for.
    """
    if receipt.doubt is not None:
        return receipt.doubt
    if receipt.payment is None or not receipt.payment.requirements:
        return "the record of its payment is gone, so the terms that were paid are unknown"
    if receipt.spent and receipt.spent_on != purchase:
        return "its payment was spent on something else"
    if receipt.payment.price not in terms.prices:
        return f"the task costs {terms.price}, and {receipt.payment.price} was paid"
    offered = read_terms(terms.offer.pricing_terms or "")
    paid = read_requirements(receipt.payment.requirements)
    if receipt.capability != offered.capability:
        return "its payment was for another service"
    if paid not in map(read_requirements, offered.accepts):
        return f"its payment was not on the offered terms; it went to {paid.pay_to[:200]!r}"
    return None
