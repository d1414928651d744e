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
    quote_b64: bytes
    payload_b64: bytes


class _Verdict(Struct, frozen=True, tag_field="status"):
    pass


class Served(_Verdict, frozen=True, tag="served"):
    billing_event: str
    transaction: str | None = None


class InProgress(_Verdict, frozen=True, tag="in_progress"):
    """The only answer to a passing fault after which Net's requester tries again."""


class PendingTier(_Verdict, frozen=True, tag="pending_tier"):
    reached: str
    required: str


class PaymentFailure(_Verdict, frozen=True, tag="failure"):
    retryable: bool
    message: str


class PaymentRejected(_Verdict, frozen=True, tag="rejected"):
    reason: str


class Invalidated(_Verdict, frozen=True, tag="invalidated"):
    reason: str


class Irregular(_Verdict, frozen=True, tag="exception"):
    kind: str


Verdict = (
    Served | InProgress | PendingTier | PaymentFailure | PaymentRejected | Invalidated | Irregular
)
ANY_VERDICT: Any = Verdict  # The union as a value, to decode by.
