"""The two queues as an operator reads them: what is known, what is at stake, what to type. Pure."""

import shlex

from tallynode.config.tokens import KNOWN, Assets
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.database import Db
from tallynode.journal.orders import Order, Refusal
from tallynode.journal.values import SECOND, Money
from tallynode.node.market.payouts import overdue
from tallynode.node.provider.lifecycle import awaits_approval
from tallynode.node.requester import lifecycle
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.orders import RefusalView
from tallynode.wire.admin.unresolved import OrderEntry, PayoutEntry, TaskEntry
from tallynode.wire.payments import mock


def stake(price: Money | None, assets: Assets) -> dict[str, str | None]:
    if price is None:
        return dict.fromkeys(PriceView.__struct_fields__)
    shown = assets.show(price.network, price.asset, price.units)
    return {"amount": price.amount, "asset": price.asset, "network": price.network, "price": shown}


def refusal_view(refusal: Refusal | None) -> RefusalView | None:
    if refusal is None:
        return None
    sent = [getattr(refusal.schematic, name, None) for name in RefusalView.__struct_fields__[3:]]
    return RefusalView(refusal.reason, refusal.message, refusal.retryable, *sent)


_TASK_RESOLVE = ("task resolve --completed REF", "task resolve --failed TEXT")
_ORDER_DECIDE = {
    "order resolve --paid": Resolve("paid"),
    "order resolve --not-paid": Resolve("not_paid"),
}
_BY_HAND: dict[str, tuple[str, ...]] = {
    "settling": ("task payment --paid TRANSACTION", "task payment --not-paid"),
    "refund_owed": ("task payment --refunded TRANSACTION",),
}
_ORDER_CLOSE = "order resolve --closed TEXT"

# reason: what is known, and the commands that settle it.
_TASKS: dict[str, tuple[str, tuple[str, ...]]] = {
    "restored": (
        "It was unfinished in the backup, and may since have been paid, run or refunded.",
        _TASK_RESOLVE,
    ),
    "refund_owed": (
        "A refund is owed and not yet confirmed. The daemon keeps sending it.",
        ("task show",),
    ),
    "settling": (
        "Its payment has no verdict yet. The daemon keeps asking for one.",
        ("task show",),
    ),
    "paid_not_submitted": (
        "Paid, and not submitted in time. It runs if its buyer submits it, and is refunded "
        "once reservation_retention_secs have passed.",
        ("task refund", *_TASK_RESOLVE),
    ),
    "paid_not_started": (
        "Paid, and not started when the daemon stopped. It runs if its buyer submits it, and is "
        "refunded once reservation_retention_secs have passed.",
        ("task refund", *_TASK_RESOLVE),
    ),
    "outcome_unknown": (
        "It was started, and nobody saw it end. It will not run again.",
        (*_TASK_RESOLVE, "task refund"),
    ),
    "admission_revoked": ("It never ran, and never will.", ("task refund", *_TASK_RESOLVE)),
}
_ORDERS = {
    "restored": (
        "It was unfinished in the backup, and may since have been paid, run or refunded.",
        ("order status", *_ORDER_DECIDE, _ORDER_CLOSE),
    ),
    "payment_unknown": (
        "The payment was sent and has no verdict. Sending it again cannot charge twice.",
        ("order purchase", *_ORDER_DECIDE),
    ),
    "funds_ambiguous": (
        "The provider refused the payment after it had it, which does not prove that no money "
        "moved. The amount still counts against the spend limit.",
        (*_ORDER_DECIDE, _ORDER_CLOSE),
    ),
    "paid_not_submitted": (
        "Paid, and the provider has not yet accepted the task.",
        ("order submit", _ORDER_CLOSE),
    ),
    "unexecutable": (
        "Paid, and the provider refuses to run it. Ask its operator for a refund.",
        (_ORDER_CLOSE,),
    ),
    "interrupted": (
        "Paid, and the provider cannot say how it ended. Its operator can resolve or refund it.",
        ("order status", _ORDER_CLOSE),
    ),
    "refund_unconfirmed": (
        "The provider says that it returned the payment, and the chain has not shown that. The "
        "daemon keeps looking if the asset has an rpc_url. The amount still counts as spent.",
        (_ORDER_CLOSE,),
    ),
    "provider_silent": (
        "Paid and accepted, and the provider has since stopped answering.",
        ("order status", _ORDER_CLOSE),
    ),
}
_TASK_REASONS = {
    admissions.Phase.PAID: "paid_not_submitted",
    admissions.Phase.STRANDED: "paid_not_started",
    admissions.Phase.INTERRUPTED: "outcome_unknown",
    admissions.Phase.REVOKED: "admission_revoked",
}
_ORDER_REASONS = {
    orders.OrderPhase.PAYING: "payment_unknown",
    orders.OrderPhase.PAID: "paid_not_submitted",
    orders.OrderPhase.SUBMITTED: "provider_silent",
}


def _word(text: str) -> str:
    """As one word of a shell line, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"


def _line(command: str, party: object, task_id: str) -> str:
    group, verb, *options = command.split()
    names = [str(party), _word(task_id)]
    words = [*options, "--", *names] if task_id.startswith("-") else [*names, *options]
    return " ".join(["tallynode", group, verb, *words])


def _age_secs(updated_at: int, now: int) -> int:
    return max(0, now - updated_at) // SECOND


def task_entry(it: Admission, now: int, assets: Assets = KNOWN) -> TaskEntry:
    payment = it.payment
    if it.restored:
        reason = "restored"
    elif payment and payment.state in _TASKS:
        reason = payment.state
    else:
        reason = _TASK_REASONS[it.phase]
    known, commands = _TASKS[reason]
    if payment and payment.price.network != mock.NETWORK and reason in _BY_HAND:
        known += f" Last: {payment.doubt}." if payment.doubt else ""
        commands += ("task refund",) * awaits_approval(payment) + _BY_HAND[reason]
    if it.imported and it.log:
        known += f" {it.log}"
    return TaskEntry(
        owner=str(it.owner),
        task_id=it.task_id,
        service=it.service,
        reason=reason,
        known=known,
        age_secs=_age_secs(it.updated_at, now),
        commands=[_line(c, it.owner, it.task_id) for c in commands if payment or "refund" not in c],
        quote_id=payment.quote_id if payment else None,
        billing_event=payment.billing_event if payment else None,
        **stake(payment.price if payment else it.price, assets),
    )


def _is_taken(it: Order, command: str, now: int) -> bool:
    try:
        if command in _ORDER_DECIDE:
            lifecycle.step(it, _ORDER_DECIDE[command], now)
    except Refused:
        return False
    return True


def order_entry(it: Order, now: int, assets: Assets = KNOWN) -> OrderEntry:
    reason = _ORDER_REASONS.get(it.phase, it.phase.value)
    if it.restored or it.refund_claim:
        reason = "restored" if it.restored else "refund_unconfirmed"
    known, commands = _ORDERS[reason]
    return OrderEntry(
        peer=str(it.provider),
        transaction=it.transaction,
        task_id=it.brief.task_id,
        service=it.brief.service,
        reason=reason,
        known=known,
        age_secs=_age_secs(it.updated_at, now),
        commands=[_line(command, *it.key) for command in commands if _is_taken(it, command, now)],
        quote_id=it.quoted.quote_id if it.quoted else None,
        billing_event=it.billing_event,
        refusal=refusal_view(it.refusal),
        **stake(it.quoted.price if it.quoted else None, assets),
    )


def payout_entries(db: Db, now: int, assets: Assets) -> tuple[PayoutEntry, ...]:
    """For the unresolved queue."""
    return tuple(
        PayoutEntry(
            id=it.id,
            profile=it.profile,
            to=it.to,
            known=f"It is owed, and the daemon keeps sending it. Last: {it.doubt or 'no answer'}.",
            age_secs=(now - it.asked_at) // SECOND,
            **stake(it.money, assets),
        )
        for it in overdue(db, now)
    )
