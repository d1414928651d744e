"""What one task costs at a price that has a rate. These functions do no I/O.

`wire/payments/rates.py` explains how the two nodes agree on the amount.
"""

from msgspec.structs import replace

from tallynode.config.assets import amount_of
from tallynode.config.tokens import Assets
from tallynode.journal.admissions import Terms
from tallynode.journal.values import Money
from tallynode.node.executors.launcher import Outcome
from tallynode.wire.payments import rates
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import read_requirements


def terms_by_rate(terms: Terms, input_bytes: int) -> Terms:
    """Return the terms with the amounts that their rates give for an input of this size."""
    text = rates.terms_for_input(terms.offer.pricing_terms or "", input_bytes)
    required = [read_requirements(template) for template in read_terms(text).accepts]
    prices = [Money(each.network, each.asset, each.amount) for each in required]
    rate = rates.rate_of(required[0])
    return replace(
        terms,
        offer=replace(terms.offer, pricing_terms=text),
        price=prices[0],
        other_prices=tuple(prices[1:]),
        metered=rate is not None and rate.metered,
    )


def terms_for_input(terms: Terms, input_bytes: int, *, by_rate: bool) -> Terms | str:
    """Return the terms for an input of this size, or why the input cannot be priced.

    A requester that does not ask to pay `by_rate` pays the offer's fixed amount, which covers the
    longest prompt that Net can send.
    """
    sized = terms_by_rate(terms, input_bytes)
    if by_rate:
        return sized
    if all(due.units <= fixed.units for due, fixed in zip(sized.prices, terms.prices, strict=True)):
        return terms
    return (
        f"the fixed price covers {terms.offer.bounds.max_prompt_bytes} bytes of input, and this "
        f"task has {input_bytes}; a newer tallynode can pay by the size of the input"
    )


def charge_units(charge: tuple[str, ...], first_price: Money, assets: Assets) -> int:
    """Return what a task says it used, in the units of its first price. Raises ValueError."""
    if (asset := assets.find(first_price.network, first_price.asset)) is None:
        raise ValueError(f"is in {first_price.asset}, which has left the config")
    return sum(map(amount_of(asset), charge))


def with_remainder(
    terms: Terms | None, paid: Money | None, outcome: Outcome, assets: Assets
) -> tuple[Outcome, int]:
    """Return the outcome, and how much of the payment the task has left unused.

    A task that states no charge costs the whole ceiling. One whose charge cannot be read fails.
    """
    if not (terms and terms.metered and terms.price and paid):
        return outcome, 0
    if outcome.charge is None or outcome.kind in ("lost", "not_started"):
        return outcome, 0
    try:
        used = charge_units(outcome.charge, terms.price, assets)
    except ValueError as error:
        log = f"the charge {' + '.join(outcome.charge[:8])!r} {error}"
        return Outcome("failed", error="the task stated a charge that is not an amount", log=log), 0
    # A payment in another of the service's assets is charged the same share, rounded up.
    unused = max(0, terms.price.units - used)
    return outcome, paid.units * unused // terms.price.units
