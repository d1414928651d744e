"""What an x402 server's replies mean for an order. These functions do no I/O."""

from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urljoin

from tallynode.config.model import Config
from tallynode.journal.orders import Refusal, WebRequest
from tallynode.journal.values import Money
from tallynode.node.chain.http import HttpReply
from tallynode.node.requester import checks
from tallynode.node.requester.checks import PriceOption
from tallynode.node.requester.refusals import permanent_error, retryable_error
from tallynode.node.requester.web.request import origin_of
from tallynode.wire import json_codec
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import OUTCOME_UNKNOWN, State
from tallynode.wire.admin.endpoint import ProblemDetails
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import http
from tallynode.wire.payments.x402 import Requirements

T = TypeVar("T")

# After these statuses the server may not have seen the request, so the same payment is sent again.
_TEMPORARY_STATUSES = (408, 429, 502, 503, 504)
_EXCERPT_BYTES = 200


def header(reply: HttpReply, name: str, kind: type[T]) -> T | None:
    """Return the document in one of the reply's headers, or None if that cannot be read."""
    with suppress(Malformed):
        return http.read_header(reply.headers.get(name, ""), kind)
    return None


def challenge_in(reply: HttpReply) -> http.PaymentRequired:
    """Return what a 402 asks for. Raises StepError."""
    if (value := reply.headers.get(http.REQUIRED)) is None:
        why = "the server answered 402 with no PAYMENT-REQUIRED header; fetch needs x402 version 2"
        raise permanent_error("bad_offer", why)
    try:
        return http.read_header(value, http.PaymentRequired)
    except Malformed as error:
        why = f"the server's PAYMENT-REQUIRED header is not valid: {error}"
        raise permanent_error("bad_offer", why) from None


def price_options(challenge: http.PaymentRequired) -> list[PriceOption]:
    """Return the prices that can be read. Each template is the price as the server wrote it."""
    options = []
    for accepted in challenge.accepts:
        with suppress(Malformed):
            required = json_codec.convert(accepted, Requirements)
            price = Money(required.network, required.asset, required.amount)
            options.append(PriceOption("", json_codec.encode(accepted), required, price))
    return options


def unsigned_payment(
    challenge: http.PaymentRequired, option: PriceOption, identifier: str
) -> bytes:
    """Return the whole payment but its signed part. This is stored as the order's quote."""
    extensions: dict[str, Any] | None = None
    if (declared := (challenge.extensions or {}).get(http.IDENTIFIER)) is not None:
        extensions = {http.IDENTIFIER: http.with_identifier(declared, identifier)}
    payment = http.PaymentSignature(
        x402_version=2,
        resource=challenge.resource,
        accepted=json_codec.parse(option.template),
        payload={},
        extensions=extensions,
    )
    return json_codec.encode(payment)


def quoted_requirements(quote: bytes, config: Config) -> Requirements:
    """Return what a stored quote asks, if this node can still pay that. Raises StepError."""
    accepted = json_codec.decode(quote, http.PaymentSignature).accepted
    required = json_codec.convert(accepted, Requirements)
    if why := checks.why_unpayable(required, config):
        raise permanent_error("unpayable", f"this node can no longer pay the price: {why}")
    return required


def result_url(reply: HttpReply, request: WebRequest) -> str | None:
    """Return the address that a 202 names, unless the address is at another origin."""
    if reply.location is not None:
        with suppress(ValueError):
            url = urljoin(request.result_url or request.url, reply.location)
            return url if origin_of(url) == request.origin else None
    return None


def is_running(reply: HttpReply, request: WebRequest) -> bool:
    """Whether a result is still to come. A 202 with nowhere to ask again is itself the result."""
    can_ask = request.result_url or result_url(reply, request) or http.TASK in reply.headers
    return reply.status == 202 and bool(can_ask)


def is_temporary(reply: HttpReply) -> bool:
    return reply.status in _TEMPORARY_STATUSES


def refusal_of(reply: HttpReply) -> Refusal:
    """Describe a reply that is neither a result nor a request for payment."""
    if 300 <= reply.status < 400:
        target = (reply.location or "").partition("?")[0]
        why = f"the server redirects to {target!a}, and fetch follows no redirect"
        return permanent_error("redirected", why).refusal
    cause = reply.body[:_EXCERPT_BYTES].decode(errors="replace")
    with suppress(Malformed):
        cause = json_codec.decode(reply.body[: 4 << 10], ProblemDetails).detail
    if challenge := header(reply, http.REQUIRED, http.PaymentRequired):
        cause = challenge.error or cause
    if (settled := header(reply, http.RESPONSE, http.PaymentResponse)) and settled.error_reason:
        cause = settled.error_reason
    error = retryable_error if is_temporary(reply) else permanent_error
    reason = "payment_rejected" if reply.status == 402 else "http_error"
    return error(reason, f"the server answered {reply.status}: {cause}".rstrip(": ")).refusal


def failed_state(reply: HttpReply, task: http.TaskStatus | None) -> State:
    """Return how a task has ended, given an error from a server that was paid."""
    if task is not None and task.state == "interrupted":
        return State("interrupted", detail=OUTCOME_UNKNOWN)
    if task is not None and task.state == "cancelled":
        return State("cancelled")
    error = task.error if task else None
    return State("failed", error=reasons.shorten(error or refusal_of(reply).message))
