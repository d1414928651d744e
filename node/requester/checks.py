"""Checks that what a provider sends agrees with what it offered. They do no I/O.

A check that fails raises StepError, unless its docstring says otherwise.
"""

from contextlib import suppress

from attrs import frozen

from tallynode.config.model import Config
from tallynode.journal.orders import Order, Quoted
from tallynode.journal.values import NEVER, SECOND, Money
from tallynode.node.requester.events import ReceiptReceived
from tallynode.node.requester.refusals import permanent_error
from tallynode.wire.a2a import hashes, reasons
from tallynode.wire.a2a.documents import Brief, Offer, Reservation, capability
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import evm, mock, pay
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.rates import Rate, rate_of
from tallynode.wire.payments.refund import RefundNote, read_note
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Requirements, read_requirements

# If a provider refuses a payment because its quote has expired, we cannot be sure that no money
# moved. Getting a new quote leaves no such doubt. So we stop paying a quote this long before it
# expires, or a tenth of its lifetime before, whichever is shorter.
QUOTE_MARGIN_NS = 5 * SECOND
# A facilitator also requires that an authorization has this long left to run.
SETTLING_MARGIN_NS = 6 * SECOND


@frozen
class PriceOption:
    """One of the prices in an offer."""

    payee: str
    template: bytes  # These are the encoded requirements, which a quote must repeat exactly.
    requirements: Requirements
    price: Money

    @property
    def rate(self) -> Rate | None:
        return rate_of(self.requirements)


def price_options(pricing_terms: str) -> list[PriceOption]:
    """Return the prices in an offer's terms that can be read, in the provider's order."""
    options = []
    with suppress(Malformed):
        terms = read_terms(pricing_terms)
        for template in terms.accepts:
            with suppress(Malformed):
                required = read_requirements(template)
                price = Money(required.network, required.asset, required.amount)
                options.append(PriceOption(terms.provider, template, required, price))
    return options


def why_unpayable(terms: Requirements, config: Config) -> str | None:
    """Return why this node could not pay such a price even if its limits allowed it, or None."""
    if (terms.scheme, terms.network) == (mock.SCHEME, mock.NETWORK):
        return None
    if terms.scheme != evm.SCHEME or evm.chain_id(terms.network) is None:
        return f"this node cannot sign for the scheme {terms.scheme!r} on {terms.network}"
    if (asset := config.assets.find(terms.network, terms.asset)) is None:
        return f"no [[assets]] entry describes {terms.asset!r} on {terms.network}"
    if not evm.is_address(terms.pay_to):
        return f"the payee {terms.pay_to!r} is not an address"
    extra = terms.extra if isinstance(terms.extra, dict) else {}
    if (method := extra.get("assetTransferMethod", "eip3009")) != "eip3009":
        return f"this node signs only EIP-3009 transfers, not {method!r}"
    for key, setting, ours in (
        ("name", "eip712_name", asset.eip712_name),
        ("version", "eip712_version", asset.eip712_version),
        ("decimals", "decimals", asset.decimals),
    ):
        if (theirs := extra.get(key, ours)) != ours:
            token = f"{asset.symbol} on {asset.network}"
            return f"the offer gives {token} the {setting} {theirs!r}, and [[assets]] {ours!r}"
    return None


def quoted_requirements(order: Order, quote: Quote, config: Config) -> Requirements:
    """Return what a stored quote asks, if the order's offer asks the same and we can pay that."""
    terms = order.offer.pricing_terms if order.offer else None
    asked = quote.provider, quote.requirements, order.quoted and order.quoted.price
    for option in price_options(terms or ""):
        if (option.payee, option.template, option.price) == asked:
            if why := why_unpayable(option.requirements, config):
                raise permanent_error("unpayable", f"this node can no longer pay the price: {why}")
            return option.requirements
    raise permanent_error("bad_quote", "the quote names another price than the order's offer")


def require_valid_brief(brief: Brief, offer: Offer | None) -> None:
    """Check that the brief is within the limits of the wire, and of the offer if there is one."""
    why = (offer and reasons.out_of_bounds(brief, offer.bounds)) or reasons.invalid_brief(brief)
    if why is not None:
        raise permanent_error("brief_unfit", why)


def require_funding_offer(offer: Offer, wanted: Brief) -> None:
    """Check that the offer to fund a balance credits and costs exactly the wanted amount."""
    amounts = {option.price.amount for option in price_options(offer.pricing_terms or "")}
    named = offer.service_id, offer.revision
    if named != (wanted.service, wanted.revision) or amounts != {wanted.revision}:
        raise permanent_error("bad_offer", f"the offer is not for exactly {wanted.revision}")


def require_reservation(
    reservation: Reservation,
    provider: int,
    brief: Brief,
    offer: Offer,
    commitment: str | None = None,
) -> None:
    """Check that the reservation is for this brief, on this offer's terms.

    A caller that has already computed the commitment of the brief and the offer may pass it.
    """
    commitment = commitment or hashes.commitment(offer, brief)
    if not (
        reservation.task_id == brief.task_id
        and reservation.commitment == commitment
        and reservation.purchase_hash == hashes.purchase_hash(reservation.admission_id, commitment)
        and reservation.capability == capability(provider, offer.service_id)
    ):
        why = "the provider reserved this task on other terms than it offered; try again"
        raise permanent_error("offer_changed", why)


def check_quote(
    signed: bytes, config: Config, option: PriceOption, reservation: Reservation, now: int
) -> Quoted:
    """Check a signed quote against the chosen price and the reservation, and return its record."""
    entity_id, price = config.identity.entity_id, option.price
    try:
        quote = read_quote(signed)
    except Malformed as error:
        raise permanent_error("bad_quote", f"the quote is not valid: {error}") from None
    for what, found, expected in (
        ("provider", quote.provider, option.payee),
        ("buyer", quote.caller, entity_id.hex()),
        ("service", quote.capability, reservation.capability),
        ("price", quote.requirements, option.template),
        ("reservation", quote.input_hash, reservation.purchase_hash),
    ):
        if found != expected:
            raise permanent_error("bad_quote", f"the quote names another {what} than was asked for")
    margin = min(QUOTE_MARGIN_NS, (quote.expires_at_ns - quote.issued_at_ns) // 10)
    payload, shown = b"", None
    if option.requirements.scheme == mock.SCHEME:
        payload = mock.payload(option.requirements, quote.quote_id, entity_id)
    else:
        margin += SETTLING_MARGIN_NS
        shown = config.assets.show(price.network, price.asset, price.units)
    if now >= (expires_at := min(quote.expires_at_ns - margin, NEVER)):
        why = "the quote expires too soon; one of the two clocks is wrong"
        raise permanent_error("bad_quote", why)
    return Quoted(
        quote_id=quote.quote_id,
        quote=signed,
        payload=payload,
        shown=shown,
        payee=bytes.fromhex(quote.provider),
        price=price,
        expires_at=expires_at,
        reserved_until=min(reservation.expires_at * SECOND, NEVER),
    )


def check_receipt(served: pay.Served, quoted: Quoted, identity: Identity) -> ReceiptReceived:
    """Return the event for a provider's statement that it was paid.

    The statement is believed even if its billing event is wrong, so this check never raises. The
    defect is recorded in the event instead.
    """
    try:
        billing = read_billing(served.billing_event)
    except Malformed as error:
        defect = reasons.shorten(f"its billing event is not valid: {error}")
        return ReceiptReceived(None, None, defect)
    billed = Money(billing.network, billing.asset, billing.amount)
    if (billing.quote_id, billing.payer, billing.payee, billed) != _terms_of(quoted, identity):
        return ReceiptReceived(served.billing_event, None, "its billing event is for other terms")
    return ReceiptReceived(served.billing_event, billing.transaction)


def refund_of(signed_note: str, quoted: Quoted, identity: Identity) -> RefundNote | None:
    """Return the note if it is the payee's, and returns all of this payment or its remainder."""
    try:
        note = read_note(signed_note)
    except Malformed:
        return None
    is_part = note.remainder is not None and int(note.amount) <= quoted.price.units
    returned = Money(note.network, note.asset, quoted.price.amount if is_part else note.amount)
    matches = (note.quote_id, note.payer, note.payee, returned) == _terms_of(quoted, identity)
    return note if matches else None


def _terms_of(quoted: Quoted, identity: Identity) -> tuple[str, str, str, Money]:
    return quoted.quote_id, identity.entity_id.hex(), quoted.payee.hex(), quoted.price
