"""The price at which this node would buy an offer."""

from attrs import frozen

from tallynode.journal.values import Money
from tallynode.node.console.amounts import Unit
from tallynode.node.console.context import PageRequest
from tallynode.node.requester import checks, spend_policy
from tallynode.wire.a2a.documents import Offer
from tallynode.wire.payments.rates import Rate
from tallynode.wire.payments.units import sized_amount


@frozen
class Price:
    """One of an offer's prices. `is_allowed` says whether [[spend]] has an entry for its asset."""

    network: str
    asset: str
    unit: Unit
    amount: int
    per_kib: int
    is_metered: bool
    is_allowed: bool

    def amount_for(self, input_bytes: int) -> int:
        return sized_amount(self.amount, self.per_kib, input_bytes)


def best_price(request: PageRequest, offer: Offer) -> Price | None:
    """Return the price that the requester prefers, or None if no price is stated or readable."""
    limits = request.backend.config().spend
    options = checks.price_options(offer.pricing_terms) if offer.pricing_terms else ()
    if not options:
        return None
    best = min(options, key=lambda option: spend_policy.rank(option.price, limits))
    return price_of(request, best.price, best.rate)


def price_of(request: PageRequest, money: Money, rate: Rate | None) -> Price:
    return Price(
        network=money.network,
        asset=money.asset,
        unit=request.unit(money.network, money.asset),
        amount=int(rate.amount) if rate else money.units,
        per_kib=int(rate.per_kib) if rate else 0,
        is_metered=bool(rate and rate.metered),
        is_allowed=spend_policy.limit_for(request.backend.config().spend, money) is not None,
    )
