"""Prices that depend on the task: on the size of its input, or on what the task says it used.

Net's offer has one fixed amount for each asset, and a requester that knows no better pays that
amount. The rate behind the amount travels in the `extra` member of the x402 requirements, which
x402 leaves to extensions and Net passes on unread. The offer's hash therefore covers the rate.

A requester that understands rates says so with HEADER in its prepare. Both nodes then compute
`terms_for_input`, each from its own count of the input. The reservation commits to those terms, so
the requester notices if the provider has computed any other price.
"""

from msgspec import Struct
from msgspec.structs import replace

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.units import MAX_AMOUNT, Amount, sized_amount
from tallynode.wire.payments.x402 import Requirements, read_requirements

HEADER = "tally-rates"
EXTRA_KEY = "tallyRate"


class Rate(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """How one price is computed, in atomic units."""

    amount: Amount
    per_kib: Amount = "0"
    metered: bool = False  # The computed amount is a ceiling, and what is not used is refunded.

    def amount_for(self, input_bytes: int) -> int:
        return min(sized_amount(int(self.amount), int(self.per_kib), input_bytes), MAX_AMOUNT)


def rate_of(requirements: Requirements) -> Rate | None:
    """Return the rate of a price, or None if the price is fixed or its rate cannot be read."""
    extra = requirements.extra
    if not isinstance(extra, dict) or EXTRA_KEY not in extra:
        return None
    try:
        return json_codec.convert(extra[EXTRA_KEY], Rate)
    except Malformed:
        return None


def has_rates(pricing_terms: str | None) -> bool:
    """Say whether an offer's terms may hold a rate. This test costs a fixed price nothing."""
    try:
        templates = read_terms(pricing_terms).accepts if pricing_terms else ()
    except Malformed:
        return False
    return any(EXTRA_KEY.encode() in template for template in templates)


def terms_for_input(pricing_terms: str, input_bytes: int) -> str:
    """Return an offer's terms with the amounts for an input of this size. Raises Malformed."""
    terms = read_terms(pricing_terms)
    accepts = tuple(_template_for_input(template, input_bytes) for template in terms.accepts)
    return json_codec.canonical(replace(terms, accepts=accepts)).decode()


def _template_for_input(template: bytes, input_bytes: int) -> bytes:
    requirements = read_requirements(template)
    if (rate := rate_of(requirements)) is None:
        return template
    amount = str(rate.amount_for(input_bytes))
    if amount == requirements.amount:
        return template
    return json_codec.encode(replace(requirements, amount=amount))
