"""The paywall's HTTP responses: errors, the 402, and the state of a task."""

from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from tallynode.journal.admissions import Admission, Payment, Phase
from tallynode.journal.values import SECOND
from tallynode.node.provider import web_sales
from tallynode.node.provider.lifecycle import OPEN
from tallynode.wire import json_codec
from tallynode.wire.payments import http, mock
from tallynode.wire.payments.refund import read_note

# Many proxies and clients refuse a longer header. The body of a 402 always has the whole schema.
MAX_CHALLENGE_BYTES = 8 << 10

# No answer may be cached or rendered, because an answer holds a secret address or a task's output.
HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}
RETRY_SOON = {"retry-after": "1"}

_STATUS_OF = {
    "not_found": HTTPStatus.NOT_FOUND,
    "bad_method": HTTPStatus.METHOD_NOT_ALLOWED,
    web_sales.CONFLICT: HTTPStatus.CONFLICT,
    "retired": HTTPStatus.GONE,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "too_many_requests": HTTPStatus.TOO_MANY_REQUESTS,
    web_sales.BUSY: HTTPStatus.SERVICE_UNAVAILABLE,
}
_EXTRA_HEADERS = {
    "bad_method": {"allow": "GET, POST"},
    "too_large": {"connection": "close"},  # The rest of the body may not have been read.
    "too_many_requests": RETRY_SOON,
    web_sales.BUSY: RETRY_SOON,
}


def json_reply(document: object, status: int, headers: dict[str, str]) -> Response:
    return Response(json_codec.encode(document), status, HEADERS | headers, "application/json")


def problem(code: str, detail: str) -> Response:
    """Return an error in the form of RFC 9457, as the admin API does."""
    status = _STATUS_OF.get(code, HTTPStatus.BAD_REQUEST)
    body = {"title": status.phrase, "status": status.value, "code": code, "detail": detail}
    headers = HEADERS | _EXTRA_HEADERS.get(code, {})
    return Response(json_codec.encode(body), status, headers, "application/problem+json")


def payment_required(
    offer: web_sales.WebOffer, resource: dict[str, Any], bazaar: dict[str, Any], error: str
) -> Response:
    def challenge(extensions: dict[str, Any]) -> http.PaymentRequired:
        return http.PaymentRequired(
            x402_version=2,
            error=error,
            resource=resource,
            accepts=tuple(map(json_codec.parse, offer.prices)),
            extensions={http.IDENTIFIER: http.identifier_extension(), **extensions},
        )

    whole = challenge({http.BAZAAR: bazaar})
    if len(header := http.write_header(whole)) > MAX_CHALLENGE_BYTES:
        header = http.write_header(challenge({}))
    return json_reply(whole, HTTPStatus.PAYMENT_REQUIRED, {http.REQUIRED: header})


def has_begun(admission: Admission) -> bool:
    """Whether the task has been launched, or never will be."""
    return admission.phase not in OPEN


def has_ended(admission: Admission) -> bool:
    return has_begun(admission) and admission.phase is not Phase.RUNNING


def task_status(admission: Admission, payment: Payment, url: str) -> http.TaskStatus:
    outcome = admission.outcome if has_ended(admission) else None
    state: Any = outcome.state if outcome else "running" if payment.has_settled else "settling"
    error = (outcome.error or outcome.detail) if outcome else None
    if admission.phase is Phase.REVOKED:
        state, error = "failed", "the provider did not run the task"
    refund = None
    if payment.state in ("refund_owed", "refunded"):
        note = read_note(payment.refund_note) if payment.refund_note else None
        transaction, is_remainder = (
            note.transaction if note else None,
            payment.refund_amount is not None,
        )
        refund = http.TaskRefund(payment.refund.amount, transaction, is_remainder)
    return http.TaskStatus(
        state=state,
        error=error,
        charged=str(payment.charged),
        refund=refund,
        refund_at=admission.refund_at and admission.refund_at // SECOND,
        state_url=url,
        events_url=f"{url}/events",
        result_url=f"{url}/result",
    )


def task_headers(admission: Admission, payment: Payment, status: http.TaskStatus) -> dict[str, str]:
    headers = {http.TASK: http.write_header(status)}
    if payment.has_settled:
        network = payment.price.network
        payer = None if network == mock.NETWORK else f"0x{admission.owner.id.hex()}"
        settled = http.PaymentResponse(True, payment.transaction or "", network, payer)
        headers[http.RESPONSE] = http.write_header(settled)
    return headers
