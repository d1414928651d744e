"""Says in the console's words how a sale or a purchase stands, and what it can be found by."""

import json
import re
from datetime import date, timedelta

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.orders import IN_DOUBT, Order, OrderPhase
from tallynode.journal.values import LOCAL, day_of
from tallynode.node.admin.views import order_state, peer_name, sale_outcome, sold_at
from tallynode.node.console.search import Document
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments import prepaid

MAX_SEARCHED_CHARACTERS = 1000  # A search reads this much of an input, and of an error.

# The values of each filter, with the words that the pages use for them.
SALE_STATUSES = {
    "not_started": "Not started",
    "running": "Running",
    "completed": "Completed",
    "failed": "Failed",
    "cancelled": "Cancelled",
    "interrupted": "Interrupted",
    "unknown": "Outcome unknown",
}
PURCHASE_STATUSES = {
    "needs_approval": "Needs approval",
    "not_started": "Not started",
    "running": "Running",
    "question": "Needs an answer",
    "completed": "Completed",
    "failed": "Failed",
    "cancelled": "Cancelled",
    "interrupted": "Interrupted",
    "refused": "Refused",
    "denied": "Denied",
    "closed": "Closed",
}
PAYMENTS = {
    "paid": "Paid",
    "prepaid": "Prepaid",
    "settling": "Settling",
    "refund_owed": "Refund owed",
    "refunded": "Refunded",
    "partly_refunded": "Partly refunded",
    "unpaid": "Not paid",
    "free": "Free",
    "top_up": "Top-up",
    "withdrawal": "Withdrawal",
}
SALE_PAYMENTS = PAYMENTS | {"hire": "Market hire"}
# These records are neither sales nor purchases, so their titles say what they are.
TRANSFER_TITLES: dict[str | None, str] = {
    prepaid.TOP_UP: "Top-up of a prepaid balance",
    prepaid.WITHDRAWAL: "Withdrawal of a prepaid balance",
}

_STATUS_OF_ORDER_STATE = {
    OrderPhase.AWAITING.value: "needs_approval",
    OrderPhase.UNEXECUTABLE.value: "refused",
    OrderPhase.AMBIGUOUS.value: "refused",
    OrderPhase.REFUNDED.value: "interrupted",
    OrderPhase.SUBMITTED.value: "running",
    "accepted": "running",
    "input_required": "question",
}


def date_of(day: int) -> date:
    return date(1970, 1, 1) + timedelta(day)


def sale_status(admission: Admission) -> str:
    if admission.phase is Phase.RUNNING:
        return "running"
    if admission.phase is Phase.STRANDED:
        return "not_started"
    unfinished = "unknown" if admission.phase is Phase.RETIRED else "not_started"
    return sale_outcome(admission) or unfinished


def sale_payment(admission: Admission) -> str:
    if (payment := admission.payment) is None:
        return "hire" if admission.owner == LOCAL else "unpaid" if admission.price else "free"
    if payment.prepaid == "withdrawal" and payment.state == "refunded" and not payment.charged:
        return "withdrawal"
    if admission.service == prepaid.TOP_UP and admission.is_credited:
        return "top_up"
    paid = "prepaid" if payment.prepaid == "task" else "paid"
    if payment.state == "refunded" and payment.charged:
        return "partly_refunded" if payment.refund.units else paid
    return paid if payment.state == "settled" else payment.state


def purchase_status(order: Order) -> str:
    state = order_state(order, prefer_task_state=True)
    if order.phase is OrderPhase.DENIED:
        return "denied"
    return state if state in PURCHASE_STATUSES else _STATUS_OF_ORDER_STATE.get(state, "not_started")


def purchase_payment(order: Order) -> str:
    if order.quoted is None:
        return "free" if order.accepted else "unpaid"
    if order.phase is OrderPhase.REFUNDED:
        return "withdrawal" if order.is_withdrawal else "refunded"
    if order.phase in IN_DOUBT:
        return "settling"
    if order.is_top_up and order.is_completed:
        return "top_up"
    paid = "prepaid" if order.is_prepaid else "paid"
    if order.remainder is not None:
        return "partly_refunded" if int(order.remainder) else paid
    if order.refund_claim is not None or order.refund_due is not None:
        return "refund_owed"
    return "unpaid" if order.spent_on is None else paid


def bought_at(order: Order) -> int:
    return order.history[0][0] if order.history else order.updated_at


def sale_error(admission: Admission) -> str | None:
    """Return a sale's error, with the cause from the log, which the buyer is not told."""
    if admission.outcome is None or (error := admission.outcome.error) is None:
        return None
    log = f"\n{admission.log.strip()}"
    if error.startswith("raised "):
        # A traceback ends with the exception's name and its message, which may have several lines.
        name = re.escape(error.removeprefix("raised "))
        starts = [found.end() for found in re.finditer(rf"\n(?=([\w.]+\.)?{name}: )", log)]
        return log[starts[-1] :] if starts else error
    if error.startswith("exit status") and (last_line := log.rpartition("\n")[2]):
        return f"{error}: {last_line}"
    return error


def purchase_error(order: Order) -> str | None:
    if order.phase is OrderPhase.DENIED:
        return None
    error = order.state.error if order.state else None
    return error or (order.refusal.message if order.refusal else None)


def input_fields(brief: Brief) -> dict[str, str] | None:
    """Return the fields of an input that is a JSON object, or None for any other input."""
    try:
        value = json.loads(brief.prompt) if brief.prompt.startswith("{") else None
        fields = {
            name: item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
            for name, item in (value or {}).items()
        }
        "".join([*fields, *fields.values()]).encode()  # JSON can spell half of a character.
    except (ValueError, RecursionError):
        return None
    return fields or None


def input_text(brief: Brief | None) -> str:
    if brief is None:
        return ""
    fields = input_fields(brief)
    return "\n".join(filter(None, fields.values())) if fields else brief.prompt


def buyer_id(admission: Admission) -> int | None:
    owner = admission.owner
    return int.from_bytes(owner.id, "big") if owner.kind == "peer" else None


def _document(*texts: str | None, **facets: object) -> Document:
    text = " ".join(text[:MAX_SEARCHED_CHARACTERS] for text in texts if text)
    return text, [facet(name, value) for name, value in facets.items()]


def facet(name: str, value: object) -> str:
    return f"{name}={value}"


def sale_document(config: Config, admission: Admission) -> Document:
    buyer = buyer_id(admission)
    return _document(
        *(admission.task_id, admission.service, input_text(admission.brief), sale_error(admission)),
        *(str(admission.owner), None if buyer is None else peer_name(config, buyer)),
        admission.payment.transaction if admission.payment else None,
        status=sale_status(admission),
        payment=sale_payment(admission),
        service=admission.service,
        party=admission.owner,
        day=date_of(day_of(sold_at(admission))),
    )


def purchase_document(config: Config, order: Order) -> Document:
    brief = order.brief
    return _document(
        *(brief.task_id, brief.service, input_text(brief), purchase_error(order)),
        order.web.origin if order.web else peer_name(config, order.provider),
        *(str(order.provider), order.transaction),
        status=purchase_status(order),
        payment=purchase_payment(order),
        service=brief.service,
        party=order.provider,
        day=date_of(day_of(bought_at(order))),
    )
