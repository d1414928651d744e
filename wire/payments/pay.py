"""The call `net.payments.pay.v1` and its verdicts."""

from typing import Any

from msgspec import Struct

SERVICE = "net.payments.pay.v1"

# Reasons of a rejection, in Net's words.
QUOTE_EXPIRED = "quote expired"
OTHER_REQUIREMENTS = "payload does not accept the quoted requirements"
OTHER_PAYMENT = "quote already has a different payment attached"
PAYLOAD_CONSUMED = "payload already consumed by another quote"


class PayCall(Struct, frozen=True):
    """The request: a signed quote, and the x402 payload that pays it."""

    quote_b64: bytes
    payload_b64: bytes


class _Verdict(Struct, frozen=True, tag_field="status"):
    pass


class Served(_Verdict, frozen=True, tag="served"):
    """The payment has settled, and this is its receipt."""

    billing_event: str
    transaction: str | None = None


class InProgress(_Verdict, frozen=True, tag="in_progress"):
    """The payment is undecided. This is the only verdict after which Net's requester retries."""


class PendingTier(_Verdict, frozen=True, tag="pending_tier"):
    """The payment has fewer confirmations than a Net provider requires."""

    reached: str
    required: str


class PaymentFailure(_Verdict, frozen=True, tag="failure"):
    """A Net provider's facilitator has failed."""

    retryable: bool
    message: str


class PaymentRejected(_Verdict, frozen=True, tag="rejected"):
    """The provider refuses the payment."""

    reason: str


class Invalidated(_Verdict, frozen=True, tag="invalidated"):
    """A Net provider has withdrawn its acceptance of the payment."""

    reason: str


class Irregular(_Verdict, frozen=True, tag="exception"):
    """A Net provider has found the payment irregular, for example because of its amount."""

    kind: str


Verdict = (
    Served | InProgress | PendingTier | PaymentFailure | PaymentRejected | Invalidated | Irregular
)
ANY_VERDICT: Any = Verdict  # The same union, typed so that it can be passed to a decoder.
