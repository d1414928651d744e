"""Net's refusals about money. Each has a header, the schematic, that says what to do next."""

from typing import Literal

from msgspec import field

from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import Document
from tallynode.wire.errors import Malformed

HEADER = "net-failure-schematic"
_TAG: Literal["net.payment.failure@1"] = "net.payment.failure@1"


class Recovery(Document, frozen=True):
    """Says who must act on a refusal, and what is safe to do next."""

    kind: str = field(name="class")
    actor: str
    safe_to_retry: bool
    safe_to_requote: bool
    next_action: str | None = None


class Schematic(Document, frozen=True):
    """Net's word for the machine-readable description of a payment refusal."""

    object: Literal["net.payment.failure@1"]
    code: str
    stage: str
    reason: str
    message: str
    retryable: bool
    recovery: Recovery
    handler_executed: bool
    funds_moved: str
    prior_payment: str
    quote_id: str | None = None
    tool_id: str | None = None


_REQUOTE = Recovery("new_quote_required", "caller_agent", False, True, "request_new_quote")
_FINAL = Recovery("non_recoverable", "caller_operator", False, False, "contact_provider_operator")
_HELD = Recovery("non_recoverable", "provider_operator", False, False, "contact_provider_operator")
_LATER = Recovery("provider_configuration_error", "provider_operator", True, True, "retry_later")
_FIX = Recovery("caller_configuration_error", "caller_operator", False, False, "fix_payment_client")
_VIOLATION = Recovery("security_violation", "caller_operator", False, False)
_PAY = Recovery("payment_required", "caller_agent", True, True, "complete_payment")

# Each reason maps to its stage, recovery and message. Net fixes all of them.
_REFUSALS = {
    "missing_quote": (
        "admission",
        _REQUOTE,
        "paid A2A task submitted without a payment quote header",
    ),
    "no_reservation": (
        "admission",
        _FINAL,
        "no admission reservation exists for this task; prepare before submitting",
    ),
    "retired": (
        "admission",
        _FINAL,
        "this task already ran and its result has been retired; the launch ledger bars a "
        "relaunch, so this proof cannot buy another run",
    ),
    "admission_revoked": (
        "admission",
        _HELD,
        "this task's admission was revoked after payment; it is held for operator "
        "reconciliation and will not run",
    ),
    "journal_unavailable": (
        "admission",
        _LATER,
        "the admission store refused a write, so nothing was started: the journal is unavailable",
    ),
    "binding_required": (
        "redeem",
        _FIX,
        "paid A2A task submitted without the payment binding signature; a task admission "
        "always requires it",
    ),
    "unknown_quote": ("redeem", _REQUOTE, "unknown quote — no payment exists for this invocation"),
    "binding_malformed": ("redeem", _FIX, "invocation binding is not a 64-byte signature"),
    "binding_rejected": (
        "redeem",
        _VIOLATION,
        "invocation binding signature does not verify against the paying identity",
    ),
    "not_settled": ("redeem", _PAY, "quote is not settled/billed — the payment never completed"),
    "wrong_tool_binding": ("redeem", _VIOLATION, "quote is bound to another capability"),
    "input_binding_mismatch": (
        "redeem",
        _VIOLATION,
        "quote does not bind the input being admitted — this payment authorizes a different "
        "unit of work",
    ),
}
_NOTHING_PAID = ("missing_quote", "unknown_quote", "not_settled")

PAID_BY_ANOTHER_QUOTE = (
    "this admission is already paid for by another quote, or the submission carried no "
    "binding signature"
)


def wrong_tool(capability: str, tool_id: str) -> str:
    return f"quote is bound to capability `{capability}`, not to tool `{tool_id}`"


def refusal(
    reason: str, tool_id: str, quote_id: str | None = None, message: str | None = None
) -> Schematic:
    stage, recovery, usual_message = _REFUSALS[reason]
    unpaid = reason in _NOTHING_PAID
    return Schematic(
        object=_TAG,
        code="payment",
        stage=stage,
        reason=reason,
        message=message or usual_message,
        retryable=recovery.safe_to_retry,
        recovery=recovery,
        handler_executed=False,
        funds_moved="no" if unpaid else "unknown",
        prior_payment="none" if unpaid else "unknown",
        quote_id=quote_id,
        tool_id=tool_id,
    )


def read(headers: tuple[tuple[str, bytes], ...]) -> Schematic | None:
    """Return the reply's schematic, or None unless there is exactly one and it is valid."""
    values = [value for name, value in headers if name.lower() == HEADER]
    if len(values) != 1:
        return None
    try:
        return json_codec.decode(values[0], Schematic)
    except Malformed:
        return None
