"""The payments that Net took, from its engine store and its billing log."""

from collections.abc import Iterable, Iterator

from attrs import evolve, frozen
from msgspec.structs import replace

from tallynode.journal.sales import Payment, Terms
from tallynode.journal.values import NEVER, Money
from tallynode.node.net_import.formats import QuoteRecord, Tombstone
from tallynode.node.net_import.stores import Place, Store
from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import SUBMIT
from tallynode.wire.identity import node_id_of
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import read_requirements

_MAY_NOT_HAVE_COME = "check that the money came before you refund it"


@frozen(kw_only=True)
class Receipt:
    place: Place
    quote_id: str
    payer: bytes
    capability: str
    provider: str  # The node id of whoever took it.
    payment: Payment | None  # None if only a tombstone is left, which has no amount.
    purchase: str | None = None  # The hash of the reservation that it was quoted for.
    spent: bool = True  # Net compacts a record only once it is redeemed.
    spent_on: str | None = None
    doubt: str | None = None  # Why the money may not have come, or not in this amount.

    @property
    def service(self) -> str | None:
        """None for the payment of a tool call."""
        return self.capability.partition(f"/{SUBMIT}/")[2] or None


def _provider(signer: str | None, capability: str) -> str:
    return str(node_id_of(bytes.fromhex(signer))) if signer else capability.partition("/")[0]


def _billed(place: Place, text: str) -> Receipt:
    with place.blamed():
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
    return Receipt(
        place=place,
        quote_id=bill.quote_id,
        payer=payment.payer,
        capability=bill.capability,
        provider=_provider(bill.payee, bill.capability),
        payment=payment,
    )


def _doubt(record: QuoteRecord) -> str | None:
    if record.frozen is not None:
        return f"Net froze its payment ({record.frozen[:200]}); {_MAY_NOT_HAVE_COME}"
    if record.billing is not None:
        return None
    if record.chain:
        return f"its payment was overpaid or not yet confirmed; {_MAY_NOT_HAVE_COME}"
    return f"its payment was in flight when Net stopped; {_MAY_NOT_HAVE_COME}"


def _recorded(quote_id: str, place: Place, record: QuoteRecord) -> Receipt:
    with place.blamed():
        required = read_requirements(record.requirements_b64)
    # Never `settling`, whatever Net knew: the daemon would move that money by itself.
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
        billed = _billed(place, json_codec.canonical(record.billing).decode())
        if (billed.quote_id, billed.payer) != (quote_id, payment.payer):
            raise place.refusal("its billing event is for another payment")
        provider = billed.provider
        if record.frozen is None and billed.payment is not None:
            payment = billed.payment
    return Receipt(
        place=place,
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


def _logged(logs: Iterable[Store]) -> Iterator[Receipt]:
    for log in logs:
        for line, text in log.tables.items():
            with (place := Place(log.path, line)).blamed():
                event = json_codec.canonical(json_codec.parse(text.encode())).decode()
            yield _billed(place, event)


def read_receipts(engine: Store | None, logs: Iterable[Store]) -> list[Receipt]:
    """One for each quote, from the fullest record of it."""
    found: dict[str, Receipt] = {}
    for receipt in _logged(logs):
        found.setdefault(receipt.quote_id, receipt)
    if engine is not None:
        for quote_id, place, stone in engine.entries("redemptions", Tombstone):
            known = found.get(quote_id) or Receipt(
                place=place,
                quote_id=quote_id,
                payer=bytes.fromhex(stone.caller_hex),
                capability=stone.capability,
                provider=_provider(None, stone.capability),
                payment=None,
            )
            found[quote_id] = evolve(known, purchase=stone.input_hash, spent_on=stone.redeemed_for)
        for quote_id, place, record in engine.entries("quotes", QuoteRecord):
            found[quote_id] = _recorded(quote_id, place, record)
    return list(found.values())


def objection(it: Receipt, terms: Terms, purchase: str) -> str | None:
    """Why this does not pay for work on these terms. Net quotes whatever a buyer asks it to."""
    if it.doubt is not None:
        return it.doubt
    if it.payment is None or not it.payment.requirements:
        return "the record of its payment is gone, so the terms that were paid are unknown"
    if it.spent and it.spent_on != purchase:
        return "its payment was spent on something else"
    if it.payment.price not in terms.prices:
        return f"it costs {terms.price}, and {it.payment.price} was paid"
    offered = read_terms(terms.offer.pricing_terms or "")
    paid = read_requirements(it.payment.requirements)
    if it.capability != offered.capability:
        return "its payment was for another service"
    if paid not in map(read_requirements, offered.accepts):
        return f"its payment was not on the offered terms; it went to {paid.pay_to[:200]!r}"
    return None
