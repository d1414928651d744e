"""Holding what a provider sends against what it offered. Pure; each check raises a Setback."""

from contextlib import suppress

from attrs import frozen

from tallynode.config.model import Config
from tallynode.journal.orders import Order, Quoted
from tallynode.journal.values import NEVER, SECOND, Money
from tallynode.node.requester import spend_policy
from tallynode.node.requester.events import ReceiptReceived
from tallynode.node.requester.refusals import permanent_error
from tallynode.wire.a2a import hashes, reasons
from tallynode.wire.a2a.documents import Brief, Offer, Reservation, capability
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity, node_id_of
from tallynode.wire.payments import evm, funding, mock, pay
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.refund import read_note
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Requirements, read_requirements

# A payload that is refused as expired leaves doubt, and a new quote does not. So we stop paying
# a quote this early, or a tenth of its life. A facilitator wants 6 s of an authorization's.
QUOTE_MARGIN_NS = 5 * SECOND
SETTLING_MARGIN_NS = 6 * SECOND


@frozen
class Template:
    """One of the prices in an offer."""

    payee: str
    data: bytes
    requirements: Requirements

    @property
    def price(self) -> Money:
        return Money(self.requirements.network, self.requirements.asset, self.requirements.amount)


def templates_of(pricing_terms: str) -> list[Template]:
    """Those that we can read, in the provider's order."""
    found = []
    with suppress(Malformed):
        terms = read_terms(pricing_terms)
        for data in terms.accepts:
            with suppress(Malformed):
                found.append(Template(terms.provider, data, read_requirements(data)))
    return found


def _obstacle(terms: Requirements, config: Config) -> str | None:
    """Why this node cannot pay such a price, whatever its limits."""
    if (terms.scheme, terms.network) == (mock.SCHEME, mock.NETWORK):
        return None
    if terms.scheme != evm.SCHEME or evm.chain_id(terms.network) is None:
        return f"it cannot sign for the scheme {terms.scheme!r} on {terms.network}"
    if (asset := config.assets.find(terms.network, terms.asset)) is None:
        return f"no [[assets]] entry describes {terms.asset!r} on {terms.network}"
    if not evm.is_address(terms.pay_to):
        return f"the payee {terms.pay_to!r} is not an address"
    extra = terms.extra if isinstance(terms.extra, dict) else {}
    if (method := extra.get("assetTransferMethod", "eip3009")) != "eip3009":
        return f"it signs only EIP-3009 transfers, not {method!r}"
    for key, setting, ours in (
        ("name", "eip712_name", asset.eip712_name),
        ("version", "eip712_version", asset.eip712_version),
        ("decimals", "decimals", asset.decimals),
    ):
        if (theirs := extra.get(key, ours)) != ours:
            token = f"{asset.symbol} on {asset.network}"
            return f"the offer gives {token} the {setting} {theirs!r}, and [[assets]] {ours!r}"
    return None


def payable(provider: int, pricing_terms: str, config: Config) -> list[Template]:
    """The prices that this node has the means to pay: at least one."""
    judged = [(it, _obstacle(it.requirements, config)) for it in templates_of(pricing_terms)]
    found = [it for it, obstacle in judged if obstacle is None]
    wanted = (why for it, why in judged if why and spend_policy.limit_for(config.spend, it.price))
    # A price that only our settings stand in the way of says more than one that we never pay.
    if (why := next(wanted, None)) and not any(
        spend_policy.limit_for(config.spend, it.price) for it in found
    ):
        found = []
    if not found:
        why = why or (judged[0][1] if judged else "none can be read")
        raise permanent_error(
            "unpayable", f"the service has no price that this node can pay: {why}"
        )
    if node_id_of(bytes.fromhex(found[0].payee)) != provider:
        raise permanent_error(
            "bad_offer", "the offer asks for payment to a key that is not the provider's"
        )
    return found


def offered(order: Order, quote: Quote, config: Config) -> Requirements:
    """What a stored quote asks, if the offer stored with it asks the same and we can pay that."""
    terms = order.offer.pricing_terms if order.offer else None
    asked = quote.provider, quote.requirements, order.quoted and order.quoted.price
    for it in templates_of(terms or ""):
        if (it.payee, it.data, it.price) == asked:
            if why := _obstacle(it.requirements, config):
                raise permanent_error("unpayable", f"this node can no longer pay the price: {why}")
            return it.requirements
    raise permanent_error("bad_quote", "the quote names another price than the order's offer")


def require_fit(brief: Brief, offer: Offer | None) -> None:
    why = (offer and reasons.out_of_bounds(brief, offer.bounds)) or reasons.invalid_brief(brief)
    if why is not None:
        raise permanent_error("brief_unfit", why)


def require_funds(offer: Offer, wanted: funding.FundingRequest) -> None:
    prices = {it.price.amount for it in templates_of(offer.pricing_terms or "")}
    named = offer.service_id, offer.revision
    if named != (funding.SERVICE_ID, wanted.amount) or prices != {wanted.amount}:
        raise permanent_error("bad_offer", f"the market's offer is not for exactly {wanted.amount}")


def is_for(reservation: Reservation, provider: int, brief: Brief, offer: Offer) -> bool:
    commitment = hashes.commitment(offer, brief)
    return (
        reservation.task_id == brief.task_id
        and reservation.commitment == commitment
        and reservation.purchase_hash == hashes.purchase_hash(reservation.admission_id, commitment)
        and reservation.capability == capability(provider, offer.service_id)
    )


def quoted(data: bytes, config: Config, template: Template, reservation: Reservation) -> Quoted:
    buyer = config.identity
    try:
        quote = read_quote(data)
    except Malformed as error:
        raise permanent_error("bad_quote", f"the quote is not valid: {error}") from None
    for what, found, expected in (
        ("provider", quote.provider, template.payee),
        ("buyer", quote.caller, buyer.entity_id.hex()),
        ("service", quote.capability, reservation.capability),
        ("price", quote.requirements, template.data),
        ("reservation", quote.input_hash, reservation.purchase_hash),
    ):
        if found != expected:
            raise permanent_error("bad_quote", f"the quote names another {what} than was asked for")
    margin = min(QUOTE_MARGIN_NS, (quote.expires_at_ns - quote.issued_at_ns) // 10)
    payload, shown = b"", None
    if template.requirements.scheme == mock.SCHEME:
        payload = mock.payload(template.requirements, quote.quote_id, buyer.entity_id)
    else:
        margin, shown = (
            margin + SETTLING_MARGIN_NS,
            spend_policy.shown(config.assets, template.price),
        )
    return Quoted(
        quote_id=quote.quote_id,
        quote=data,
        payload=payload,
        shown=shown,
        payee=bytes.fromhex(quote.provider),
        price=template.price,
        expires_at=min(quote.expires_at_ns - margin, NEVER),
        reserved_until=min(reservation.expires_at * SECOND, NEVER),
    )


def _terms_of(it: Quoted, buyer: Identity) -> tuple[str, str, str, Money]:
    return it.quote_id, buyer.entity_id.hex(), it.payee.hex(), it.price


def receipt(served: pay.Served, it: Quoted, buyer: Identity) -> ReceiptReceived:
    """The provider says that it was paid, so it is. A receipt that does not hold is noted."""
    try:
        event = read_billing(served.billing_event)
    except Malformed as error:
        return ReceiptReceived(
            None, None, reasons.shorten(f"its billing event is not valid: {error}")
        )
    billed = Money(event.network, event.asset, event.amount)
    if (event.quote_id, event.payer, event.payee, billed) != _terms_of(it, buyer):
        return ReceiptReceived(served.billing_event, None, "its billing event is for other terms")
    return ReceiptReceived(served.billing_event, event.transaction)


def refunds(text: str, it: Quoted, buyer: Identity) -> bool:
    """Whether this note is the payee's word that it returned the whole of this payment."""
    try:
        note = read_note(text)
    except Malformed:
        return False
    returned = Money(note.network, note.asset, note.amount)
    return (note.quote_id, note.payer, note.payee, returned) == _terms_of(it, buyer)
